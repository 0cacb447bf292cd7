//! What the machine was like before `host setup`. It lies in /run, so it ends with the boot, as the
//! changes do.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::system::binding::Binding;
use nvmerail_proto::os_error::writing;
use nvmerail_sys::host::hugepages::Pool;
use nvmerail_sys::host::{PciAddress, files};

const FOLDER: &str = "/run/nvmerail-host";
const PATH: &str = "/run/nvmerail-host/before.json";

#[derive(Debug, thiserror::Error)]
#[error("cannot use {PATH} {}", writing(.0, "check that /run is writable, or remove that file"))]
pub struct RecordError(io::Error);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub controllers: Vec<Moved>,
    pub pools: Vec<Grown>,
    pub has_mounted: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Moved {
    pub address: PciAddress,
    /// Under vfio-pci the kernel no longer tells it.
    pub serial: Option<String>,
    pub before: Binding,
}

#[derive(Serialize, Deserialize)]
pub struct Grown {
    pub pool: Pool,
    pub total_before: u64,
    pub used_before: u64,
    /// If not, any growth since is someone else's.
    pub has_grown: bool,
    /// The pages that each config needs, by its path.
    pub claims: BTreeMap<String, u64>,
}

impl Grown {
    /// Pages that were free before count towards the claims, and those in use do not.
    pub fn wanted(&self) -> u64 {
        self.total_before.max(self.used_before + self.claims.values().sum::<u64>())
    }
}

/// An exclusive lock on changing the machine and its record.
pub struct HostLock {
    _locked: File,
}

impl HostLock {
    pub fn take() -> Result<Self, RecordError> {
        let folder = fs::create_dir_all(FOLDER).and_then(|()| File::open(FOLDER));
        let locked = folder.and_then(|folder| folder.lock().map(|()| folder));
        Ok(Self { _locked: locked.map_err(RecordError)? })
    }

    /// Comes before the changes, so that those of a run that is cut short can be undone too.
    pub fn save(&self, record: &Record) -> Result<(), RecordError> {
        let save = || -> io::Result<()> {
            files::replace(Path::new(PATH), &serde_json::to_vec_pretty(record)?)?;
            // A dry run by any user reads it, whatever the umask was.
            fs::set_permissions(FOLDER, fs::Permissions::from_mode(0o755))?;
            fs::set_permissions(PATH, fs::Permissions::from_mode(0o644))
        };
        save().map_err(RecordError)
    }
}

impl Record {
    pub fn load() -> Result<Self, RecordError> {
        match fs::read(PATH) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).map_err(RecordError),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_grows_only_by_what_its_free_pages_lack() {
        let wanted = |total_before, used_before, claims: &[u64]| {
            let claims =
                claims.iter().enumerate().map(|(config, &pages)| (config.to_string(), pages)).collect();
            Grown {
                pool: Pool { page_bytes: 2 << 20, numa_node: None },
                total_before,
                used_before,
                has_grown: false,
                claims,
            }
            .wanted()
        };
        assert_eq!([wanted(0, 0, &[64]), wanted(100, 0, &[64]), wanted(100, 80, &[64])], [64, 100, 144]);
        assert_eq!(wanted(100, 0, &[64, 64]), 128);
    }
}
