//! `init --discover`: a config for the machine's free drives and its NICs. It writes to no drive.

mod inventory;
mod proposal;

use std::fs;
use std::path::{Path, PathBuf};

pub use self::proposal::{DiscoverOptions, Proposal};

use self::inventory::Inventory;
use crate::ToolError;
use nvmerail_node::config::Config;
use nvmerail_node::{NodeError, Scaffold, TOKEN};
use nvmerail_sys::host::files;

pub fn propose(options: &DiscoverOptions) -> Result<Proposal, ToolError> {
    Proposal::for_machine(&Inventory::of_this_machine(options.takes_drives_with_data), options)
}

/// Writes the config and a fresh token, or neither. Returns their paths.
pub fn save(proposal: &Proposal, directory: &Path) -> Result<[PathBuf; 2], ToolError> {
    let (config, token, text) =
        (Scaffold::config_path(directory), directory.join(TOKEN), proposal.to_string());
    Config::parse(&text, &config)?;
    let failed = |path: &Path, cause| ToolError::from(NodeError::writing(path, cause));
    fs::create_dir_all(directory).map_err(|cause| failed(directory, cause))?;
    files::create_text(&config, &text).map_err(|cause| failed(&config, cause))?;
    files::create_secret(&token).map_err(|cause| {
        let _ = fs::remove_file(&config);
        failed(&token, cause)
    })?;
    Ok([config, token])
}
