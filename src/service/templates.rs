//! Calls on an owner's templates.

use std::io::Read;

use super::{Call, Error, NewSandbox, Observer, Result, Template, TemplateFiles, TemplateRecipe};
use crate::engine::{ImageName, ImageTask};

impl Call {
    pub fn template(&self, name: &str, tag: &str) -> Result<Option<Template>> {
        self.engine().images.template(&self.owner, name, tag)
    }

    /// Every tag of all templates, or of the one with this name.
    pub async fn templates(&self, name: Option<&str>) -> Result<Vec<Template>> {
        self.engine().images.templates(&self.owner, name).await
    }

    /// The user that templates have, if the default image has that account.
    pub async fn default_template_user(&self) -> Result<Option<String>> {
        self.engine().images.default_user(&self.owner).await
    }

    /// What a sandbox of the template starts from.
    pub async fn template_source(&self, template: &Template) -> Result<NewSandbox> {
        let source = self.engine().template_source(&self.owner, template);
        self.cancel.run_until_cancelled(source).await.ok_or_else(Error::cancelled)?
    }

    pub fn template_files(&self, hash: &str) -> Result<Option<TemplateFiles>> {
        self.engine().images.template_files(&self.owner, hash)
    }

    pub async fn store_template_files(
        &self,
        hash: String,
        tarball: impl Read + Send + 'static,
    ) -> Result<TemplateFiles> {
        self.set_subject(&hash);
        let unused = ImageName { name: hash.clone(), is_shared: false };
        let store = move |task: &ImageTask| task.store_template_files(&hash, tarball);
        ImageTask::run(self.engine(), &self.owner, unused, &self.cancel, store).await
    }

    /// Cancelling does not stop it.
    pub async fn build_template(
        &self,
        (name, tags): (&str, &[String]),
        recipe: TemplateRecipe,
        observer: Observer,
    ) -> Result<()> {
        self.set_subject(name);
        self.engine().build_template(&self.owner, (name, tags), recipe, observer).await
    }

    pub async fn tag_template(&self, template: Template, tags: &[String]) -> Result<()> {
        self.set_subject(&template.image_name());
        self.engine().tag_template(&self.owner, template, tags).await
    }

    pub async fn remove_templates(&self, templates: Vec<Template>) -> Result<()> {
        templates.first().iter().for_each(|template| self.set_subject(&template.name));
        self.engine().remove_templates(&self.owner, templates).await
    }
}
