//! `put -r`: every file under a folder becomes a value.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::pipeline::{Direction, End, Item};
use super::{Report, TreeCopy, names};
use crate::ToolError;
use nvmerail_client::{Buffer, Condition, Error, ErrorKind, Operation, Outcome, check_value_size};
use nvmerail_proto::os_error::reading;
use nvmerail_proto::text::Escaped;
use nvmerail_sys::host::pending_file::PENDING_MARK;

struct Upload(Condition);

impl TreeCopy<'_> {
    /// A file that cannot be stored is reported, and does not stop the others.
    pub fn upload(&mut self, condition: Condition) -> Result<Report, ToolError> {
        let (mut report, root) = (Report::about(&self.prefix), self.directory);
        fs::read_dir(root).map_err(|cause| {
            let why = reading(&cause, "give DIR first, and then PREFIX");
            ToolError::Wrong(format!("cannot read the folder {root:?} {why}"))
        })?;
        let item = |(path, size): (PathBuf, u64)| {
            let inner = path.strip_prefix(root).expect("the walk began there");
            let key = names::key_of(&inner.iter().map(OsStrExt::as_bytes).collect::<Vec<_>>());
            Item { key: [&self.prefix[..], &key].concat(), size, place: path }
        };
        let mut items: Vec<_> = files_under(root, &mut report.failures).into_iter().map(item).collect();
        items.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        if let Some([a, b]) = items.windows(2).find(|pair| pair[0].key == pair[1].key) {
            let (a, b, key) = (&a.place, &b.place, Escaped(&a.key));
            return Err(ToolError::Wrong(format!(
                "nothing was stored: {a:?} and {b:?} both stand for key \"{key}\"; remove one"
            )));
        }
        self.transfer(&mut Upload(condition), items, &mut report);
        Ok(report)
    }
}

/// Each with its size. A link to a file counts as that file.
fn files_under(root: &Path, failures: &mut Vec<String>) -> Vec<(PathBuf, u64)> {
    let (mut folders, mut files) = (vec![root.to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        let entries = fs::read_dir(&folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let failed = |cause: &io::Error| failures.push(format!("cannot read {folder:?} ({cause})"));
        for entry in entries.inspect_err(failed).unwrap_or_default() {
            let path = entry.path();
            match path.metadata() {
                Ok(_) if entry.file_type().is_ok_and(|kind| kind.is_dir()) => folders.push(path),
                Ok(_) if entry.file_name().as_bytes().starts_with(PENDING_MARK.as_bytes()) => {
                    failures.push(format!("{path:?} is left from a get that was killed; remove it"))
                }
                Ok(found) if found.is_file() => match check_value_size(found.len()) {
                    Ok(()) => files.push((path, found.len())),
                    Err(error) => failures.push(format!("{path:?}: {error}")),
                },
                Ok(found) if found.is_dir() => {
                    failures.push(format!("{path:?} is a link to a folder; copy that on its own"))
                }
                Ok(_) => failures.push(format!("{path:?} is not a regular file; move it out of the tree")),
                Err(cause) => failures.push(format!("cannot read {path:?} ({cause})")),
            }
        }
    }
    files
}

/// Returns the file's length, which need not be what it was during the walk.
fn read_into(path: &Path, buffer: &mut [u8]) -> io::Result<usize> {
    let (mut file, mut len) = (File::open(path)?, 0);
    while let moved @ 1.. = file.read(&mut buffer[len..])? {
        len += moved;
    }
    if file.read(&mut [0])? == 0 { Ok(len) } else { Err(io::Error::other("it grew meanwhile; try again")) }
}

impl Direction for Upload {
    type Place = PathBuf;

    fn begin<'k>(
        &mut self,
        item: &'k Item<PathBuf>,
        mut buffer: Buffer,
    ) -> Result<Operation<'k>, (End, Buffer)> {
        match read_into(&item.place, &mut buffer) {
            Ok(len) => Ok(Operation::put(&item.key, buffer, len).only(self.0)),
            Err(cause) => Err((End::Failed(format!("cannot read {:?} ({cause})", item.place)), buffer)),
        }
    }

    fn end(&mut self, item: &Item<PathBuf>, result: Result<Outcome, Error>, _: &[u8]) -> End {
        match result {
            Ok(outcome) => End::Copied(outcome.size),
            Err(error) if error.kind() == ErrorKind::ConditionFailed => End::Skipped,
            Err(error) => End::of_error(format_args!("{:?}", item.place), &error),
        }
    }
}
