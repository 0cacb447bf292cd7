//! The drives' SMART logs. They are read ahead of any scrape, since a sick drive may take long to answer.

use std::collections::BTreeMap;
use std::sync::Weak;
use std::time::Duration;

use parking_lot::Mutex;

use nvmerail_device::admin::Smart;
use nvmerail_device::{Drives, IoError};

pub const INTERVAL: Duration = Duration::from_secs(60);

/// By the name of each NVMe drive. `None` if it did not give its log.
#[derive(Default)]
pub struct SmartLogs(Mutex<BTreeMap<String, Option<Smart>>>);

impl SmartLogs {
    pub fn refresh(&self, shards: &[Weak<Drives>]) {
        let held = shards.iter().filter_map(Weak::upgrade).flat_map(|drives| drives.held());
        for (_, drive) in held {
            let Ok(admin) = drive.admin() else { continue };
            let (name, log) = (drive.name().to_string(), Smart::read(&*admin));
            let before = self.0.lock().insert(name.clone(), log.clone().ok());
            if let (Err(error), None | Some(Some(_))) = (log, before) {
                let advice = match error {
                    IoError::Os(libc::EACCES | libc::EPERM) => {
                        "; that needs root or CAP_SYS_ADMIN".to_owned()
                    }
                    other => other.advice(),
                };
                tracing::warn!(drive = name, "cannot read the SMART log of drive {name} ({error}){advice}");
            }
        }
    }

    /// `None` for a drive that has no such log, such as a file.
    pub fn of(&self, drive: &str) -> Option<Option<Smart>> {
        self.0.lock().get(drive).cloned()
    }
}
