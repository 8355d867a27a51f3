//! Takes the operator's certificates out of a layer again, after `update-ca-certificates` has
//! copied them into the guest's own trust store.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;

use crate::file_changes::Attributes;
use crate::image::{Content, Draft, Result};
use crate::layers::Node;
use crate::wire::OPERATORS_CERTIFICATES;

pub fn file_name() -> &'static OsStr {
    Path::new(OPERATORS_CERTIFICATES).file_name().unwrap_or_default()
}

/// Returns whether the layer has a bundle of its own. Its path has no link in it.
pub fn remove(layer: &mut Draft, bundle: &Path, certificates: &str) -> Result<bool> {
    let (link, top) = (Path::new(file_name()).with_extension("pem"), layer.view.layers[0].clone());
    let is_ours = |node: &Node, target: &Path| {
        // The bundle gets a link by its hash too, if the operator's certificate is all that it has.
        let is_by_hash = node.path.extension().is_some_and(|it| it == "0");
        [&link, Path::new(OPERATORS_CERTIFICATES)].contains(&target)
            || is_by_hash && bundle.file_name() == Some(target.as_os_str())
    };
    let is_own = |node: &Node| node.source().starts_with(&top);
    let folder = layer.view.find(bundle.parent().unwrap_or(bundle))?.filter(|it| it.meta.is_dir());
    for node in folder.map(|it| it.children()).transpose()?.unwrap_or_default() {
        if is_own(&node) && fs::read_link(node.source()).is_ok_and(|it| is_ours(&node, &it)) {
            layer.put(&node.path, Content::Removed, &Attributes::default())?;
        }
    }
    let found = layer.view.find_no_follow(bundle)?;
    let Some(node) = found.filter(is_own) else {
        return Ok(false);
    };
    // An earlier copy may be one that the Dockerfile has added itself.
    let text = layer.view.read_text(&bundle.to_string_lossy());
    if let Some((before, after)) = text.rsplit_once(certificates) {
        layer.put_bytes(
            bundle,
            [before, after].concat().as_bytes(),
            &Attributes::of_node(&node),
        )?;
    }
    Ok(true)
}
