//! The log of a power-cut check: JSON lines, each made durable before the next write goes out.
//!
//! It may lag behind the drives, and its last line may be torn. It never claims more than they did.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::ToolError;
use nvmerail_proto::os_error::{reading, writing};

const LONGEST_LINE: u64 = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct LoggedDrive {
    pub name: String,
    pub serial: Option<(String, u32)>,
    pub pages: u64,
    /// SMART's power cycles and unsafe shutdowns.
    pub power_counters: Option<[u64; 2]>,
    pub shares_a_disk_with_the_log: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    /// A string, since many JSON tools round numbers this large.
    pub run: String,
    pub boot_id: Option<String>,
    pub drives: Vec<LoggedDrive>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    PowerCutCheck(Header),
    /// For each drive, how many blocks have been written and then flushed.
    Acknowledged(Vec<u64>),
    /// The drives that still had power when the writing was stopped.
    Stopped(Vec<usize>),
}

pub struct Log {
    file: File,
    path: PathBuf,
}

impl Log {
    /// Takes a new file, or a pipe to another machine.
    pub fn check_unused(path: &Path) -> Result<(), ToolError> {
        let is_taken =
            |found: Metadata| !found.file_type().is_fifo() && (!found.is_file() || found.len() > 0);
        if path.metadata().is_ok_and(is_taken) {
            return Err(ToolError::Usage(format!(
                "nothing was written: {path:?} is there already; give --log a new file, or a pipe"
            )));
        }
        Ok(())
    }

    pub fn create(path: &Path) -> Result<Self, ToolError> {
        Self::check_unused(path)?;
        let create = || {
            let file = OpenOptions::new().append(true).create(true).open(path)?;
            if file.metadata()?.is_file() {
                File::open(path.canonicalize()?.parent().unwrap_or(path))?.sync_all()?;
            }
            Ok(Self { file, path: path.to_owned() })
        };
        create().map_err(|cause| unwritable(path, &cause))
    }

    /// That of its file system. A pipe has none.
    pub fn device_number(&self) -> Option<u64> {
        self.file.metadata().ok().filter(Metadata::is_file).map(|found| found.dev())
    }

    pub fn append(&mut self, line: &Line) -> Result<(), ToolError> {
        let written = self.file.write_all(format!("{}\n", serde_json::json!(line)).as_bytes());
        match written.and_then(|()| self.file.sync_data()) {
            // What a pipe says to a sync.
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            other => other.map_err(|cause| unwritable(&self.path, &cause)),
        }
    }
}

fn unwritable(path: &Path, cause: &io::Error) -> ToolError {
    let why = writing(cause, "name another place with --log");
    ToolError::Wrong(format!("cannot write the log {path:?} {why}"))
}

pub struct LoggedRun {
    pub header: Header,
    pub run: u64,
    pub acknowledged: Vec<u64>,
    pub stopped: Vec<usize>,
}

impl LoggedRun {
    pub fn read(path: &Path) -> Result<Self, ToolError> {
        Self::parse(path).map_err(|cause| {
            let why = reading(&cause, "give the one that `--power-cut write` wrote");
            ToolError::Usage(format!("cannot use the log {path:?} {why}"))
        })
    }

    fn parse(path: &Path) -> io::Result<Self> {
        let (mut reader, mut bytes) = (BufReader::new(File::open(path)?), Vec::new());
        let mut next = || {
            bytes.clear();
            let len = (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut bytes)?;
            io::Result::Ok((len > 0).then(|| serde_json::from_slice::<Line>(&bytes).ok()))
        };
        let Some(Some(Line::PowerCutCheck(header))) = next()? else {
            return Err(io::Error::other("it does not start as one"));
        };
        let run = header.run.parse().map_err(io::Error::other)?;
        let mut logged =
            Self { acknowledged: vec![0; header.drives.len()], header, run, stopped: Vec::new() };
        let is_plausible = |blocks: &[u64]| blocks.iter().all(|&count| count < 1 << 60);
        while let Some(line) = next()? {
            match line {
                Some(Line::Acknowledged(blocks))
                    if blocks.len() == logged.acknowledged.len() && is_plausible(&blocks) =>
                {
                    logged.acknowledged = blocks
                }
                Some(Line::Stopped(drives)) => logged.stopped = drives,
                _ if next()?.is_none() => break,
                _ => return Err(io::Error::other("it is damaged before its last line")),
            }
        }
        Ok(logged)
    }
}
