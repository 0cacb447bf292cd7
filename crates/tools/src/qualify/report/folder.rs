//! Saving a report in all of its forms, so that a crash at any moment leaves each file whole.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::{Report, html, ocp, sheet};
use crate::ToolError;
use nvmerail_proto::os_error::writing;
use nvmerail_sys::host::files;

const FILES: [&str; 5] = ["report.json", "report.html", "report.ocp.jsonl", "checks.csv", "measurements.csv"];

pub struct Folder(PathBuf);

fn unwritable(path: &Path, cause: &io::Error) -> ToolError {
    let why = writing(cause, "name another folder with --out");
    ToolError::Wrong(format!("cannot write the report to {path:?} {why}"))
}

impl Folder {
    /// A report that is there already may have taken days, so it moves to a folder of its own.
    pub fn prepare(path: &Path) -> Result<Self, ToolError> {
        let prepare = || {
            fs::create_dir_all(path)?;
            tempfile::tempfile_in(path)?;
            let earlier: Vec<_> = FILES.iter().filter(|name| path.join(name).is_file()).collect();
            if !earlier.is_empty() {
                let mut places = (1_u64..).map(|number| path.join(format!("earlier-{number}")));
                let aside =
                    places.find(|place| place.symlink_metadata().is_err()).expect("some number is free");
                fs::create_dir(&aside)?;
                earlier.iter().try_for_each(|name| fs::rename(path.join(name), aside.join(name)))?;
                tracing::info!("moved the report that was there to {aside:?}");
            }
            Ok(Self(path.to_owned()))
        };
        prepare().map_err(|cause| unwritable(path, &cause))
    }

    /// Whether [`Self::prepare`] would work. It leaves nothing behind.
    pub fn check_writable(path: &Path) -> Result<(), ToolError> {
        let nearest = path.ancestors().find(|place| place.symlink_metadata().is_ok());
        tempfile::tempfile_in(nearest.unwrap_or(Path::new(".")))
            .map(drop)
            .map_err(|cause| unwritable(path, &cause))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn save(&self, report: &Report) -> Result<(), ToolError> {
        let save = || {
            let (json, page) = (serde_json::to_vec_pretty(report)?, html::page(report).into_string());
            let contents = [
                json,
                page.into(),
                ocp::lines(report).into(),
                sheet::checks(report)?,
                sheet::measurements(report)?,
            ];
            FILES
                .iter()
                .zip(contents)
                .try_for_each(|(name, bytes)| files::replace(&self.0.join(name), &bytes))
        };
        save().map_err(|cause| unwritable(&self.0, &cause))
    }
}
