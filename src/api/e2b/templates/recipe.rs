//! Reads the base and the steps of a build.

use std::collections::HashMap;

use serde::Deserialize;

use super::{find, is_built_in, not_found};
use crate::api::e2b::error::unsupported;
use crate::service::{
    Action, Call, Code, Launch, Result, TemplateBase, TemplateFiles, TemplateRecipe, TemplateStep,
};

/// Each may add a layer, of which an image can have only so many.
const MAX_STEPS: usize = 400;
const MAX_COMMAND_BYTES: usize = 100 << 10;
/// E2B's own images, for which the default image stands.
const BUILT_IN_IMAGES: [&str; 2] = ["e2bdev/base", "e2bdev/code-interpreter"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Definition {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Registry>,
    force: Option<bool>,
    #[serde(default)]
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
struct Registry {
    r#type: String,
    username: Option<String>,
    password: Option<String>,
}

/// The SDKs also send fields that only say how they have uploaded the files.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Step {
    r#type: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
}

impl Definition {
    pub async fn into_recipe(
        self,
        call: &Call,
        launch: Launch,
        files: &HashMap<String, TemplateFiles>,
    ) -> Result<TemplateRecipe> {
        if self.steps.len() > MAX_STEPS {
            let most = format!("a template may have {MAX_STEPS} steps; join some commands");
            return Err(Code::LimitExceeded.because(most));
        }
        let base = self.base(call).await?;
        let steps = self.steps.iter().zip(1..).map(|(step, number)| {
            let action =
                step.action(call, files).map_err(|it| it.context(format!("step {number}")));
            Ok(TemplateStep { action: action?, no_cache: step.force == Some(true) })
        });
        let command =
            |line: Option<String>| line.filter(|it| !it.is_empty()).map(checked).transpose();
        let (start_command, ready) = (command(self.start_cmd)?, command(self.ready_cmd)?);
        Ok(TemplateRecipe {
            base,
            steps: steps.collect::<Result<_>>()?,
            no_cache: self.force == Some(true),
            launch: Launch { start_command, ready_command: ready.map(without_ss), ..launch },
        })
    }

    async fn base(&self, call: &Call) -> Result<TemplateBase> {
        let given = [&self.from_template, &self.from_image];
        match given.map(|name| name.as_deref().filter(|name| !name.is_empty())) {
            [Some(template), None] => match find(call, template).await? {
                Some(built) => Ok(TemplateBase::Template(built.into())),
                None if is_built_in(template) => Ok(TemplateBase::DefaultImage),
                None => Err(not_found(template)),
            },
            [None, Some(image)] => {
                let short = image.trim_start_matches("docker.io/").trim_end_matches(":latest");
                if BUILT_IN_IMAGES.contains(&short) {
                    return Ok(TemplateBase::DefaultImage);
                }
                let login = self.from_image_registry.as_ref().map(Registry::login).transpose()?;
                Ok(TemplateBase::Image { reference: image.into(), login })
            }
            _ => Err(Code::InvalidArgument.because("give either fromImage or fromTemplate")),
        }
    }
}

impl Registry {
    fn login(&self) -> Result<(String, String)> {
        let login = self.username.clone().zip(self.password.clone());
        login
            .filter(|_| self.r#type == "registry")
            .ok_or_else(|| unsupported("a registry's login other than a user name and a password"))
    }
}

impl Step {
    fn action(&self, call: &Call, held: &HashMap<String, TemplateFiles>) -> Result<Action> {
        let optional = |index: usize| self.args.get(index).filter(|it| !it.is_empty()).cloned();
        Ok(match (&*self.r#type.to_uppercase(), &self.args[..]) {
            ("RUN", [command] | [command, _]) => {
                Action::Run { command: checked(command.clone())?, user: optional(1) }
            }
            ("COPY" | "ADD", [source, destination, rest @ ..]) if rest.len() <= 2 => {
                let hash = self.files_hash.as_deref().unwrap_or_default();
                let files = held.get(hash).cloned().or(call.template_files(hash)?);
                let missing = || Code::InvalidArgument.because("its files were not uploaded");
                Action::Copy {
                    files: files.ok_or_else(missing)?,
                    source: source.clone(),
                    destination: destination.clone(),
                    owner: optional(2),
                    mode: optional(3),
                }
            }
            ("ENV" | "ARG", words) if words.len() % 2 == 0 => {
                Action::Env(words.chunks(2).map(|it| (it[0].clone(), it[1].clone())).collect())
            }
            ("WORKDIR", [path]) => Action::Workdir(path.clone()),
            ("USER", [name]) => Action::User(name.clone()),
            (other, words) => {
                return Err(unsupported(&format!("{other:.50} with {} arguments", words.len())));
            }
        })
    }
}

/// Linux passes no longer argument to a program.
fn checked(command: String) -> Result<String> {
    if command.len() > MAX_COMMAND_BYTES {
        let most = MAX_COMMAND_BYTES >> 10;
        let text = format!("a command may have {most} KiB; copy it into the template as a script");
        return Err(Code::LimitExceeded.because(text));
    }
    Ok(command)
}

/// The SDKs wait for a port with `ss`, which E2B adds to every image and most images lack.
fn without_ss(ready: String) -> String {
    let forms = [(r#"[ -n "$(ss -Htuln sport = :"#, r#")" ]"#), ("ss -tuln | grep :", "")];
    let port = |(start, end)| ready.strip_prefix(start)?.strip_suffix(end)?.parse::<u16>().ok();
    forms.into_iter().find_map(port).map_or(ready.clone(), |port| {
        format!("grep -qs ':{port:04X} 0*:0000 0[A7]' /proc/net/tcp* /proc/net/udp* # port {port}")
    })
}
