//! What a template is built from, and what its build reports.

use std::sync::Arc;

use super::{Launch, Template};
use crate::image::Layer;

pub struct TemplateRecipe {
    pub base: TemplateBase,
    pub steps: Vec<TemplateStep>,
    pub no_cache: bool,
    /// Without commands of its own, it gets those of a base that is a template.
    pub launch: Launch,
}

pub enum TemplateBase {
    DefaultImage,
    /// It is pulled if the owner lacks it, with this user name and password.
    Image {
        reference: String,
        login: Option<(String, String)>,
    },
    Template(Box<Template>),
}

pub struct TemplateStep {
    pub action: Action,
    /// Neither this step nor a later one comes from the cache.
    pub no_cache: bool,
}

/// Variables are expanded in all but a command, a source and a variable's name.
pub enum Action {
    Run {
        command: String,
        user: Option<String>,
    },
    /// `source` is a path or a pattern, and `files` has what it matched, at the same paths.
    Copy {
        files: TemplateFiles,
        source: String,
        destination: String,
        owner: Option<String>,
        mode: Option<String>,
    },
    Env(Vec<(String, String)>),
    Workdir(String),
    /// The account is added if it is missing.
    User(String),
}

/// An upload. It lies in its owner's build cache, and lasts at least as long as this does.
#[derive(Clone)]
pub struct TemplateFiles(pub(in crate::engine::images) Layer);

pub type Observer = Arc<dyn Fn(BuildEvent) + Send + Sync>;

pub enum BuildEvent<'a> {
    Begins(BuildPhase),
    Output(&'a [u8]),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum BuildPhase {
    #[default]
    Base,
    /// By its index.
    Step(usize),
    /// The start and ready commands.
    Start,
}
