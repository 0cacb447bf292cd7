//! `put -r`: every file under a folder becomes a value.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::pipeline::{Direction, End, Item, Moved};
use super::resume::{FileState, ResumeLog};
use super::{Report, TreeCopy, lifetime, names};
use crate::ToolError;
use nvmerail_client::{
    Buffer, Client, Condition, Error, ErrorKind, Expiry, FileWriter, Operation, Outcome, Stat,
    check_value_size,
};
use nvmerail_proto::os_error::reading;
use nvmerail_proto::text::Escaped;
use nvmerail_sys::host::pending_file::PENDING_MARK;

/// How each file is stored.
#[derive(Clone, Copy)]
pub struct WriteOptions {
    pub condition: Condition,
    pub may_have_parts: bool,
    /// It takes the place of the one that a file records.
    pub expiry: Option<Expiry>,
    pub is_pinned: bool,
}

struct Upload {
    options: WriteOptions,
    keeps_lifetimes: bool,
    log: ResumeLog,
}

type Source = (PathBuf, FileState);

impl TreeCopy<'_> {
    /// A file that cannot be stored is reported, and does not stop the others.
    pub fn upload(&mut self, options: WriteOptions) -> Result<Report, ToolError> {
        let (mut report, root) = (Report::about(&self.prefix), self.directory);
        fs::read_dir(root).map_err(|cause| {
            let why = reading(&cause, "give DIR first, and then PREFIX");
            ToolError::Wrong(format!("cannot read the folder {root:?} {why}"))
        })?;
        let item = |((path, state), size): (Source, u64)| {
            let inner = path.strip_prefix(root).expect("the walk began there");
            let key = names::key_of(&inner.iter().map(OsStrExt::as_bytes).collect::<Vec<_>>());
            Item { key: [&self.prefix[..], &key].concat(), size, place: (path, state) }
        };
        let mut items: Vec<_> = files_under(root, &mut report.failures).into_iter().map(item).collect();
        items.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        if let Some([a, b]) = items.windows(2).find(|pair| pair[0].key == pair[1].key) {
            let (a, b, key) = (&a.place.0, &b.place.0, Escaped(&a.key));
            return Err(ToolError::Wrong(format!(
                "nothing was stored: {a:?} and {b:?} both stand for key \"{key}\"; remove one"
            )));
        }
        let log = ResumeLog::open(
            self,
            &format!("put {:?}", (options.may_have_parts, options.expiry, options.is_pinned)),
        );
        if !log.is_empty() {
            let listed = self.client.list_what_is_left(&self.prefix).0.into_iter();
            let versions = HashMap::<_, _>::from_iter(listed.map(|entry| (entry.key, entry.version)));
            let is_done = |item: &mut Item<Source>| {
                versions.get(&item.key).is_some_and(|&version| log.has(&item.key, version, item.place.1))
            };
            report.resumed = items.extract_if(.., is_done).count() as u64;
        }
        let mut upload = Upload { options, keeps_lifetimes: self.keeps_lifetimes, log };
        self.transfer(&mut upload, items, &mut report);
        upload.log.close(&report);
        Ok(report)
    }
}

/// Each with its size. A link to a file counts as that file.
fn files_under(root: &Path, failures: &mut Vec<String>) -> Vec<(Source, u64)> {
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
                Ok(found) if found.is_file() => files.push(((path, FileState::of(&found)), found.len())),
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
fn read_into(mut file: File, buffer: &mut [u8]) -> io::Result<usize> {
    let mut len = 0;
    while let moved @ 1.. = file.read(&mut buffer[len..])? {
        len += moved;
    }
    if file.read(&mut [0])? == 0 { Ok(len) } else { Err(io::Error::other("it grew meanwhile; try again")) }
}

/// Reports what is read through it.
pub struct Metered<'a, R>(pub R, pub &'a Moved<'a>);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).and_then(|count| self.1(count).map(|()| count))
    }
}

impl Upload {
    /// Also returns how to store that file.
    fn open(&self, path: &Path) -> Result<(File, WriteOptions), End> {
        let (file, mut options) = (File::open(path).map_err(|cause| unreadable(path, &cause))?, self.options);
        if self.keeps_lifetimes {
            let (expires_at, is_pinned) =
                lifetime::recorded(&file).map_err(|cause| unreadable(path, &cause))?;
            options.expiry = options.expiry.or(expires_at.map(Expiry::At));
            options.is_pinned |= is_pinned;
        }
        match options.expiry {
            // Storing it would delete the key's present value.
            Some(Expiry::At(time)) if time <= SystemTime::now() => Err(End::Expired),
            _ => Ok((file, options)),
        }
    }

    fn has_its_own_pin(&self, path: &Path) -> bool {
        !self.options.is_pinned && self.open(path).is_ok_and(|(_, options)| options.is_pinned)
    }

    fn end_of(&mut self, item: &Item<Source>, result: Result<Stat, Error>) -> End {
        match result {
            Ok(stored) => {
                self.log.add(&item.key, stored.version, item.place.1);
                End::Copied(stored.size)
            }
            Err(error) if error.kind() == ErrorKind::ConditionFailed => End::Skipped,
            // A cache that has no room for another pin still takes the other files.
            Err(error) if error.kind() == ErrorKind::Full && self.has_its_own_pin(&item.place.0) => {
                End::Failed(format!(
                    "{:?}, which is pinned unless you add --values-only: {error}",
                    item.place.0
                ))
            }
            Err(error) => End::of_error(format_args!("{:?}", item.place.0), &error),
        }
    }
}

fn unreadable(path: &Path, cause: &io::Error) -> End {
    End::Failed(format!("cannot read {path:?} ({cause})"))
}

impl Direction for Upload {
    type Place = Source;

    fn begin<'k>(
        &mut self,
        item: &'k Item<Source>,
        mut buffer: Buffer,
    ) -> Result<Operation<'k>, (End, Buffer)> {
        let (file, WriteOptions { condition, expiry, is_pinned, .. }) = match self.open(&item.place.0) {
            Ok(opened) => opened,
            Err(end) => return Err((end, buffer)),
        };
        match read_into(file, &mut buffer) {
            Ok(len) => {
                let put = Operation::put(&item.key, buffer, len)
                    .only(condition)
                    .expiring(expiry.unwrap_or_default());
                Ok(if is_pinned { put.pinned() } else { put })
            }
            Err(cause) => Err((unreadable(&item.place.0, &cause), buffer)),
        }
    }

    fn end(&mut self, item: &mut Item<Source>, result: Result<Outcome, Error>, _: &[u8]) -> End {
        self.end_of(item, result.map(Stat::from))
    }

    fn stream(&mut self, client: &mut Client, item: &Item<Source>, moved: &Moved<'_>) -> End {
        let (source, options) = match self.open(&item.place.0) {
            Ok((file, options)) => (Metered(file, moved), options),
            Err(end) => return end,
        };
        let result = options.start_writer(&item.key, item.size).and_then(|mut writer| {
            writer.copy_from(client, source)?;
            writer.finish(client)
        });
        self.end_of(item, result)
    }
}

impl WriteOptions {
    /// `size` is the least that the file has.
    pub fn start_writer(&self, key: &[u8], size: u64) -> Result<FileWriter, Error> {
        let writer = FileWriter::new(key, self.condition).expiring(self.expiry.unwrap_or_default());
        let writer = if self.is_pinned { writer.pinned() } else { writer };
        if self.may_have_parts { Ok(writer) } else { check_value_size(size).map(|()| writer.without_parts()) }
    }
}
