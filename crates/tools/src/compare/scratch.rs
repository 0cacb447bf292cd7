//! Temporary drive files, for a comparison that has no config.

use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::ToolError;
use crate::bench::{Plan, footprint, most_default_keys};
use nvmerail_node::Scaffold;
use nvmerail_proto::config::Address;
use nvmerail_proto::limits::CHUNK;
use nvmerail_proto::text::Size;
use nvmerail_sys::host::is_in_ram;

/// For the journal and the smallest checkpoints.
const METADATA: u64 = 32 << 20;
const METADATA_PER_KEY: u64 = 2048;

/// Makes a node with one drive that is large enough for `plan`. Returns its folder and its config's path.
pub fn create(
    parent: Option<&Path>,
    plan: &Plan,
    listen: Option<&Address>,
) -> Result<(TempDir, PathBuf), ToolError> {
    let usual = [std::env::temp_dir(), "/var/tmp".into(), ".".into()];
    let parent =
        parent.or_else(|| usual.iter().map(PathBuf::as_path).find(|path| path.is_dir() && !is_in_ram(path)));
    let parent = parent.unwrap_or(&usual[0]);
    if is_in_ram(parent) {
        return Err(ToolError::Usage(format!(
            "{parent:?} is on tmpfs, where a read is a memory copy; name a folder on a disk with --dir"
        )));
    }
    let folder = tempfile::Builder::new().prefix("nvmerail-compare-").tempdir_in(parent);
    let folder = folder.map_err(|cause| ToolError::Scratch(parent.to_owned(), cause))?;

    let keys = |size| plan.keys.unwrap_or_else(|| most_default_keys(size));
    // The deepest run has twice the depth, and freed space comes back a little later.
    let bytes = |&size: &usize| (keys(size) + 4 * plan.overwrites()) * footprint(size);
    let max_keys = plan.sizes.iter().map(|&size| 2 * keys(size) + 1024).max().unwrap_or(1);
    let data = plan.sizes.iter().map(bytes).max().unwrap_or(0);
    let size = (data + data / 8 + METADATA + max_keys * METADATA_PER_KEY).next_multiple_of(CHUNK as u64);
    tracing::info!("making a temporary drive of {} in {parent:?}", Size(size));
    let scaffold = Scaffold::new().drives(1).drive_size(size).max_keys(max_keys);
    let loopback = "tcp://127.0.0.1:0".parse().expect("it is an address");
    scaffold
        .listen([listen.cloned().unwrap_or(loopback)])
        .create_and_report(folder.path(), &plan.interrupted)?;
    let config = Scaffold::config_path(folder.path());
    Ok((folder, config))
}
