//! `get -r`: every value under a prefix becomes a file.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::batch::{Batch, Fill};
use super::folder::Folder;
use super::pipeline::{Direction, End, Item, Moved};
use super::resume::{FileState, ResumeLog};
use super::{Report, TreeCopy, lifetime, names, nothing_under};
use crate::ToolError;
use nvmerail_client::{
    Buffer, Client, Condition, Entry, Error, ErrorKind, Lifetime, Operation, Outcome, Stat,
};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::os_error::writing;
use nvmerail_proto::text::{Escaped, one_line};
use nvmerail_proto::wire::Op;

struct Download<'a> {
    directory: &'a Path,
    root: Folder,
    prefix_len: usize,
    keeps_lifetimes: bool,
    batch: Batch<Written>,
    log: ResumeLog,
    /// Of the files that had to be committed early.
    ends: Vec<End>,
}

#[derive(Clone)]
struct Written {
    key: Vec<u8>,
    path: Vec<u8>,
    stat: Stat,
}

struct Place {
    /// Whether another key goes on from this one with a slash.
    is_also_a_folder: bool,
    /// Only a STAT tells a value's lifetime. So that comes first, and the GET asks for the same version.
    found: Option<Outcome>,
}

impl TreeCopy<'_> {
    /// The files are durable when this returns. A value that cannot be read does not stop the others.
    pub fn download(&mut self) -> Result<Report, ToolError> {
        let mut report = Report::about(&self.prefix);
        let mut entries = self.list(&mut report)?;
        entries.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        entries.dedup_by(|a, b| a.key == b.key);
        let place_of = |Entry { key, .. }: &Entry| {
            let folder = [key, &b"/"[..]].concat();
            let next = entries.get(entries.partition_point(|other| other.key < folder));
            Place { is_also_a_folder: next.is_some_and(|other| other.key.starts_with(&folder)), found: None }
        };
        let places: Vec<_> = entries.iter().map(place_of).collect();
        let directory = self.directory;
        let unwritable = |cause| {
            let why = writing(&cause, "check it and its permissions");
            ToolError::Wrong(format!("cannot write to the folder {directory:?} {why}"))
        };
        let (root, prefix_len) = (Folder::create(directory).map_err(unwritable)?, self.prefix.len());
        let (log, batch, keeps_lifetimes) =
            (ResumeLog::open(self, "get"), Batch::new(), self.keeps_lifetimes);
        let mut download =
            Download { directory, root, prefix_len, keeps_lifetimes, batch, log, ends: Vec::new() };
        let item = |(Entry { key, size, .. }, place)| Item { key, size, place };
        let mut items: Vec<_> = entries.into_iter().zip(places).map(item).collect();
        let clashes = case_clashes(items.iter().map(|item| &item.key[..]));
        if !clashes.is_empty() && download.root.ignores_case().map_err(unwritable)? {
            report.failures.extend(items.extract_if(.., |item| clashes.contains(&item.key)).map(|item| {
                format!(
                    "key \"{}\": its path differs from another's only in letter case, which DIR ignores; use \
                     another file system",
                    Escaped(&item.key)
                )
            }));
        }
        self.transfer(&mut download, items, &mut report);
        download.batch.await_closers();
        download.batch.sync().map_err(|errno| unwritable(errno.into()))?;
        if report.resumed > 0 {
            // A run that was killed has left their names unsynced.
            download.root.descriptor().and_then(|root| Ok(rustix::fs::syncfs(root)?)).map_err(unwritable)?;
        }
        download.log.close(&report);
        Ok(report)
    }

    /// A backup is most wanted when a drive has failed, so it takes what the others hold.
    fn list(&mut self, report: &mut Report) -> Result<Vec<Entry>, Error> {
        let mut entries = match self.client.list(self.typed).collect() {
            Err::<Vec<_>, _>(error) if error.kind() == ErrorKind::Unavailable => {
                let (entries, gaps) = self.client.list_what_is_left(self.typed);
                report.gaps = gaps.iter().map(|gap| one_line(&gap.to_string())).collect();
                entries
            }
            listed => listed?,
        };
        let listed = entries.len();
        entries.retain(|entry| entry.key.starts_with(&self.prefix));
        report.outside = (listed - entries.len()) as u64;
        if entries.is_empty() && !self.prefix.is_empty() && report.gaps.is_empty() {
            return Err(nothing_under(&self.prefix, report.outside));
        }
        Ok(entries)
    }
}

/// The keys with a file or a folder whose name an earlier key has in another letter case.
fn case_clashes<'a>(keys: impl Iterator<Item = &'a [u8]>) -> HashSet<Vec<u8>> {
    let mut spellings = HashMap::new();
    let clashes = |key: &&'a [u8]| {
        let ends = (0..key.len()).filter(|&end| key[end] == b'/').chain([key.len()]);
        ends.map(|end| &key[..end]).any(|path| {
            let folded = xxhash_rust::xxh3::xxh3_128(String::from_utf8_lossy(path).to_lowercase().as_bytes());
            *spellings.entry(folded).or_insert(path) != path
        })
    };
    keys.filter(clashes).map(<[u8]>::to_vec).collect()
}

fn is_out_of_space(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl Download<'_> {
    fn names_of(&self, item: &Item<Place>) -> Vec<Vec<u8>> {
        names::path_of(item.key.get(self.prefix_len..).unwrap_or_default(), item.place.is_also_a_folder)
    }

    fn state_of(&self, path: &[u8]) -> Option<FileState> {
        self.directory.join(OsStr::from_bytes(path)).symlink_metadata().ok().as_ref().map(FileState::of)
    }

    fn lifetime_of(&self, found: Outcome) -> Lifetime {
        found.lifetime.filter(|_| self.keeps_lifetimes).unwrap_or_default()
    }

    /// A new TTL keeps the value's version, so the log alone cannot tell.
    fn is_done(&self, item: &Item<Place>, found: Outcome) -> bool {
        if self.log.is_empty() {
            return false;
        }
        let path = self.names_of(item).join(&b'/');
        self.state_of(&path).is_some_and(|state| self.log.has(&item.key, found.version, state))
            && File::open(self.directory.join(OsStr::from_bytes(&path)))
                .and_then(|file| lifetime::recorded(&file))
                .is_ok_and(|(expires_at, _)| expires_at == self.lifetime_of(found).expires_at())
    }

    fn write(&mut self, item: &Item<Place>, found: Outcome, fill: &mut Fill<'_>) -> End {
        let names = self.names_of(item);
        let (name, folders) = names.split_last().expect("a path has a file");
        let written = Written { key: item.key.clone(), path: names.join(&b'/'), stat: found.into() };
        let lifetime = self.lifetime_of(found);
        let fill_all = &mut |file: &mut File| lifetime::record(file, lifetime).and_then(|()| fill(file));
        match self
            .root
            .descend(folders)
            .and_then(|folder| self.batch.add(&folder, name, fill_all, written.clone()))
        {
            Ok(None) => End::Deferred,
            Ok(Some(written)) => self.end_of(&written, Ok(())),
            // The files that the batch replaces give their space back.
            Err(cause) if is_out_of_space(&cause) && self.batch.holds_space() => {
                self.ends = self.commit();
                self.batch.await_closers();
                self.write(item, found, fill)
            }
            Err(cause) => self.end_of(&written, Err(cause)),
        }
    }

    fn end_of(&mut self, Written { key, path, stat }: &Written, outcome: io::Result<()>) -> End {
        let cause = match outcome.map_err(io::Error::downcast::<Error>) {
            Ok(()) => {
                self.state_of(path).into_iter().for_each(|state| self.log.add(key, stat.version, state));
                return End::Copied(stat.size);
            }
            Err(Ok(error)) => return unreadable(key, &error),
            Err(Err(cause)) => cause,
        };
        let text = format!("cannot write {:?} ({cause})", OsStr::from_bytes(path));
        let would_repeat = is_out_of_space(&cause)
            || matches!(cause.kind(), io::ErrorKind::ReadOnlyFilesystem | io::ErrorKind::Unsupported);
        if would_repeat { End::Fatal(text) } else { End::Failed(text) }
    }
}

fn unreadable(key: &[u8], error: &Error) -> End {
    End::of_error(format_args!("key \"{}\"", Escaped(key)), error)
}

fn end_of_error(item: &Item<Place>, error: &Error) -> End {
    match error.kind() {
        ErrorKind::NotFound => End::Skipped,
        ErrorKind::ConditionFailed => End::Again(item.size),
        _ => unreadable(&item.key, error),
    }
}

impl Direction for Download<'_> {
    type Place = Place;

    fn begin<'k>(&mut self, item: &'k Item<Place>, buffer: Buffer) -> Result<Operation<'k>, (End, Buffer)> {
        Ok(match item.place.found {
            None => Operation::new(Op::Stat, &item.key, Some(buffer)),
            Some(found) => Operation::get(&item.key, buffer).only(Condition::IfVersion(found.version)),
        })
    }

    fn end(&mut self, item: &mut Item<Place>, result: Result<Outcome, Error>, bytes: &[u8]) -> End {
        match (result, item.place.found.take()) {
            (Ok(found), None) if self.is_done(item, found) => End::Resumed,
            (Ok(found), None) => {
                item.place.found = Some(found);
                End::Again(found.size)
            }
            (Ok(Outcome { len, .. }), Some(found)) => {
                self.write(item, found, &mut |file| file.write_all(&bytes[..len]).map(|()| len))
            }
            (Err(error), _) => end_of_error(item, &error),
        }
    }

    fn stream(&mut self, client: &mut Client, item: &Item<Place>, moved: &Moved<'_>) -> End {
        let stored = match client.open(&item.key) {
            Ok(Some(stored)) => stored,
            Ok(None) => return End::Skipped,
            Err(error) => return unreadable(&item.key, &error),
        };
        let same_version = Condition::IfVersion(stored.stat().version);
        let found = match client.call(Operation::stat(&item.key).only(same_version)).result {
            Ok(found) if self.is_done(item, found) => return End::Resumed,
            Ok(found) => found,
            Err(error) => return end_of_error(item, &error),
        };
        self.write(item, found, &mut |file| {
            client.read(&stored, 0, u64::MAX, |bytes| {
                file.write_all(bytes).and_then(|()| moved(bytes.len()))
            })?;
            Ok(narrow(stored.stat().size))
        })
    }

    fn has_capacity(&self, in_flight: usize) -> bool {
        self.batch.has_capacity(in_flight)
    }

    fn commit(&mut self) -> Vec<End> {
        let mut ends = std::mem::take(&mut self.ends);
        ends.extend(self.batch.commit().into_iter().map(|(written, outcome)| self.end_of(&written, outcome)));
        ends
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_a_file_system_without_letter_case_would_merge_are_found() {
        let keys = ["A/x", "A/y", "B", "a/z", "b", "bb", "c/É", "c/é"];
        let clashes = case_clashes(keys.into_iter().map(str::as_bytes));
        assert_eq!(clashes, HashSet::from(["a/z", "b", "c/é"].map(Vec::from)));
    }
}
