//! Makes a layer of what a guest has changed of its image.

use std::io::BufRead;
use std::path::{Path, PathBuf};

use super::{ImageInfo, ImageTask, certificates};
use crate::engine::Result;
use crate::engine::changes::Changes;
use crate::engine::sandbox::boot::{BootSpec, Purpose};
use crate::engine::sandbox::{Sandbox, SandboxRequest};
use crate::file_changes::{Attributes, Change, Kind};
use crate::image::{self, Content, Draft, Image, Layer, changes};
use crate::layers::View;
use crate::wire::{
    Account, CA_BUNDLE, ImageConfig, JAVA_TRUST_STORE, OPERATORS_CERTIFICATES, OUTPUT_FOLDER,
    TMP_PLACEHOLDER,
};

/// What the guest agent writes in every sandbox.
const AGENTS_FILES: [&str; 6] = [
    "/etc/hostname",
    "/etc/hosts",
    "/etc/resolv.conf",
    ImageConfig::FILE,
    OUTPUT_FOLDER,
    TMP_PLACEHOLDER,
];

/// A guest's changes, in two parts.
pub(super) struct Captured {
    /// On top of the image's own files.
    pub layer: Draft,
    /// What belongs in no image, on top of the guest's whole root.
    pub excluded: Draft,
}

impl ImageTask {
    /// The sandbox is saved first, and goes on meanwhile.
    pub fn commit(&self, sandbox: &Sandbox) -> Result<ImageInfo> {
        let saved = self.until_cancelled(sandbox.ask(|reply| SandboxRequest::Save(true, reply)))?;
        let (engine, image) = (&self.engine, self.store().load(saved.artifacts.image.clone())?);
        let (config, id) = (saved.config, saved.checkpoint.id.clone());
        let source =
            BootSpec { config, checkpoint: Some(saved.checkpoint), artifacts: saved.artifacts };
        let changes = match source.config.runsc.host_storage {
            true => Changes::OnDisk(&id),
            false => engine.changes_in_copy(self.wait(engine.boot_for(
                &self.owner,
                Purpose::Daemon,
                &source,
                false,
            ))?),
        };
        let gateways = engine.secrets_certificate(&source.config)?;
        let provisioned = (&source.config.provisioned[..], &*gateways);
        let layer = self.install(self.capture(changes, &image, vec![], provisioned)?.layer)?;

        let (identity, mut config) = (&source.config.identity, image.config());
        config.user = identity.user.clone().or(config.user);
        if let Some(workdir) = &identity.workdir {
            let workdir = Account::resolve(config.workdir(), workdir);
            config.workdir = Some(workdir.display().to_string());
        }
        self.finish(self.store().configure(Some(&layer), &config)?)
    }

    /// For a layer that is known by nothing but what refers to it.
    pub(super) fn install(&self, draft: Draft) -> Result<Layer> {
        Ok(self.store().install(draft, &hex::encode(rand::random::<[u8; 32]>()))?)
    }

    /// The guest has started from `image`. It has `mounts` at these real paths, and may have
    /// `provisioned` files that the settings no longer name, and the certificate of the gateway.
    pub(super) fn capture(
        &self,
        changes: Changes,
        image: &Image,
        mounts: Vec<PathBuf>,
        (provisioned, gateways): (&[String], &str),
    ) -> Result<Captured> {
        let (room, files) = (self.room()?, self.store().files_of(image)?);
        let mut captured = Captured {
            layer: self.store().draft(files.as_ref(), room)?,
            excluded: self.store().draft(Some(&image.layer), room)?,
        };
        let view = image.layer.view()?;
        let certificates = &[&self.engine.network.provisioning.certificates, gateways].concat();
        let mut exclusions = self.exclusions(image, &view, mounts, (provisioned, certificates));
        exclusions.has_java_store = !gateways.is_empty();
        self.engine.read_changes(changes, &view, &self.cancel, |input| {
            Ok(changes::for_each(input, |change, input| {
                captured.apply(change, input, &exclusions)
            })?)
        })?;
        let mut made_for = exclusions.added;
        if let Some((bundle, _)) = exclusions.bundle {
            match certificates::remove(&mut captured.layer, &bundle, certificates)? {
                // Their folder is now the package's.
                true => made_for.retain(|path| !path.ends_with(certificates::file_name())),
                false => made_for.push(bundle),
            }
        }
        captured.remove_folders_made_for(&made_for)?;
        Ok(captured)
    }

    /// Those of the operator's files that a step has left with other text.
    pub(super) fn changed_by_step(&self, image: &Image, after: &Draft) -> Vec<PathBuf> {
        let (config, read) =
            (image.config(), |path: &Path| after.view.read_text(&path.to_string_lossy()));
        let root = Account::root(|path| read(Path::new(path)));
        let files = self.engine.network.provisioning.files.iter();
        let files = files.map(|(path, text)| (config.provisioned(&root, path), text));
        files.filter(|(path, text)| read(path) != **text).map(|(path, _)| path).collect()
    }

    fn exclusions(
        &self,
        image: &Image,
        view: &View,
        mut added: Vec<PathBuf>,
        (provisioned, certificates): (&[String], &str),
    ) -> Exclusions {
        let (provisioning, config) = (&self.engine.network.provisioning, image.config());
        let real = |path: &Path| view.resolve(path).unwrap_or(path.into());
        let root = Account::root(|path| view.read_text(path));
        let operators = provisioning.files.keys().chain(provisioned);
        added.extend(operators.map(|path| real(&config.provisioned(&root, path))));
        let mut bundle = None;
        if !certificates.is_empty() {
            added.push(real(OPERATORS_CERTIFICATES.as_ref()));
            let before = view.find(CA_BUNDLE).ok().flatten().map_or(0, |node| node.meta.len());
            bundle = Some((real(CA_BUNDLE.as_ref()), before + certificates.len() as u64));
        }
        // The guest agent replaces a link that has one of these names.
        let agents = AGENTS_FILES.map(Path::new).map(|path| {
            real(path.parent().unwrap_or(path)).join(path.file_name().unwrap_or_default())
        });
        Exclusions { agents: agents.into(), added, bundle, has_java_store: false }
    }
}

struct Exclusions {
    agents: Vec<PathBuf>,
    /// The operator's files, which may hold a mirror's password, and a build step's mounts.
    added: Vec<PathBuf>,
    /// The bundle of certificates, with its size if only the operator's have been added.
    bundle: Option<(PathBuf, u64)>,
    has_java_store: bool,
}

impl Exclusions {
    fn has(&self, path: &Path) -> bool {
        self.agents.iter().chain(&self.added).any(|excluded| path.starts_with(excluded))
            || self.has_java_store && path.ends_with(JAVA_TRUST_STORE)
    }

    fn is_provisioned_bundle(&self, Change { path, kind, .. }: &Change) -> bool {
        let is_it = |(bundle, size): &(PathBuf, u64)| {
            bundle == Path::new(path) && matches!(kind, Kind::File(found) if found == size)
        };
        self.bundle.as_ref().is_some_and(is_it)
    }
}

impl Captured {
    fn apply(
        &mut self,
        change: Change,
        input: &mut impl BufRead,
        exclusions: &Exclusions,
    ) -> image::Result<()> {
        let path = Path::new(&change.path);
        let is_excluded = exclusions.has(path) || exclusions.is_provisioned_bundle(&change);
        let (draft, other) = match is_excluded {
            true => (&mut self.excluded, &self.layer),
            false => (&mut self.layer, &self.excluded),
        };
        // A package manager links what it installs from its cache, if both are on one disk.
        if let Kind::HardLink(first) = &change.kind
            && exclusions.has(Path::new(first)) != is_excluded
            && let Some(original) = other.view.find_no_follow(Path::new(first))?
        {
            return draft.copy(&original, path, |_| {});
        }
        changes::apply(&change, input, draft)
    }

    fn remove_folders_made_for(&mut self, paths: &[PathBuf]) -> image::Result<()> {
        let below = View { layers: self.layer.view.layers[1..].into() };
        for folder in paths.iter().flat_map(|path| path.ancestors().skip(1)) {
            let node = self.layer.view.find_no_follow(folder)?.filter(|it| it.meta.is_dir());
            let is_empty = node.is_some_and(|it| it.children().is_ok_and(|it| it.is_empty()));
            if is_empty && folder.parent().is_some() && !below.has_folder(folder) {
                self.layer.put(folder, Content::Removed, &Attributes::default())?;
            }
        }
        Ok(())
    }
}
