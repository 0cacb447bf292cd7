//! `get -r`: every value under a prefix becomes a file.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use super::batch::Batch;
use super::folder::Folder;
use super::pipeline::{Direction, End, Item};
use super::{Report, TreeCopy, names};
use crate::ToolError;
use nvmerail_client::{Buffer, Entry, Error, ErrorKind, MAX_VALUE, Operation, Outcome};
use nvmerail_proto::os_error::writing;
use nvmerail_proto::text::{Escaped, one_line};

struct Download {
    root: Folder,
    prefix_len: usize,
    batch: Batch<Written>,
    /// Of the files that had to be committed early.
    ends: Vec<End>,
}

/// A file's path and size.
type Written = (Vec<u8>, usize);

/// Whether another key goes on from this one with a slash.
struct IsAlsoAFolder(bool);

impl TreeCopy<'_> {
    /// The files are durable when this returns. A value that cannot be read does not stop the others.
    pub fn download(&mut self) -> Result<Report, ToolError> {
        let mut report = Report::about(&self.prefix);
        let mut entries = self.list(&mut report)?;
        entries.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        entries.dedup_by(|a, b| a.key == b.key);
        let is_also_a_folder = |Entry { key, .. }: &Entry| {
            let folder = [key, &b"/"[..]].concat();
            let next = entries.get(entries.partition_point(|other| other.key < folder));
            IsAlsoAFolder(next.is_some_and(|other| other.key.starts_with(&folder)))
        };
        let places: Vec<_> = entries.iter().map(is_also_a_folder).collect();
        let item = |(Entry { key, size, .. }, place)| Item { key, size: size.min(MAX_VALUE as u64), place };
        let mut items: Vec<_> = entries.into_iter().zip(places).map(item).collect();

        let directory = self.directory;
        let unwritable = |cause| {
            let why = writing(&cause, "check it and its permissions");
            ToolError::Wrong(format!("cannot write to the folder {directory:?} {why}"))
        };
        let (root, prefix_len) = (Folder::create(directory).map_err(unwritable)?, self.prefix.len());
        let clashes = case_clashes(items.iter().map(|item| &item.key[..]));
        if !clashes.is_empty() && root.ignores_case().map_err(unwritable)? {
            report.failures.extend(items.extract_if(.., |item| clashes.contains(&item.key)).map(|item| {
                format!(
                    "key \"{}\": its path differs from another's only in letter case, which DIR ignores; use \
                     another file system",
                    Escaped(&item.key)
                )
            }));
        }
        let mut download = Download { root, prefix_len, batch: Batch::new(), ends: Vec::new() };
        self.transfer(&mut download, items, &mut report);
        download.batch.await_closers();
        download.batch.sync().map_err(|errno| unwritable(errno.into()))?;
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
            let hint = report.hint().map_or_else(String::new, |hint| format!(", but {hint}"));
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("no key starts with \"{}\"{hint}", report.prefix),
            ));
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

fn end_of(((path, len), outcome): (Written, io::Result<()>)) -> End {
    let Err(cause) = outcome else { return End::Copied(len as u64) };
    let text = format!("cannot write {:?} ({cause})", OsStr::from_bytes(&path));
    let would_repeat = is_out_of_space(&cause) || cause.kind() == io::ErrorKind::ReadOnlyFilesystem;
    if would_repeat { End::Fatal(text) } else { End::Failed(text) }
}

impl Download {
    fn write(&mut self, names: &[Vec<u8>], bytes: &[u8]) -> End {
        let (name, folders) = names.split_last().expect("a path has a file");
        let written = || (names.join(&b'/'), bytes.len());
        match self.root.descend(folders).and_then(|folder| self.batch.add(&folder, name, bytes, written())) {
            Ok(None) => End::Deferred,
            Ok(Some(written)) => end_of((written, Ok(()))),
            // The files that the batch replaces give their space back.
            Err(cause) if is_out_of_space(&cause) && self.batch.holds_space() => {
                self.ends = self.commit();
                self.batch.await_closers();
                self.write(names, bytes)
            }
            Err(cause) => end_of((written(), Err(cause))),
        }
    }
}

impl Direction for Download {
    type Place = IsAlsoAFolder;

    fn begin<'k>(
        &mut self,
        item: &'k Item<IsAlsoAFolder>,
        buffer: Buffer,
    ) -> Result<Operation<'k>, (End, Buffer)> {
        Ok(Operation::get(&item.key, buffer))
    }

    fn end(&mut self, item: &Item<IsAlsoAFolder>, result: Result<Outcome, Error>, bytes: &[u8]) -> End {
        let len = match result.as_ref().map_err(|error| (error.kind(), error.found(), error)) {
            Ok(outcome) => outcome.len,
            Err((ErrorKind::NotFound, ..)) => return End::Skipped,
            Err((ErrorKind::BufferTooSmall, Some(found), _))
                if (item.size + 1..=MAX_VALUE as u64).contains(&found.size) =>
            {
                return End::Grown(found.size);
            }
            Err((.., error)) => return End::of_error(format_args!("key \"{}\"", Escaped(&item.key)), error),
        };
        let names = names::path_of(item.key.get(self.prefix_len..).unwrap_or_default(), item.place.0);
        self.write(&names, &bytes[..len])
    }

    fn has_capacity(&self, in_flight: usize) -> bool {
        self.batch.has_capacity(in_flight)
    }

    fn commit(&mut self) -> Vec<End> {
        self.ends.drain(..).chain(self.batch.commit().into_iter().map(end_of)).collect()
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
