//! `get -r`: every value under a prefix becomes a file.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use super::folder::Folder;
use super::pipeline::{Direction, End, Item};
use super::{Report, TreeCopy, names};
use crate::client::{Buffer, Entry, Error, ErrorKind, MAX_VALUE, Operation, Outcome};
use crate::text::{Escaped, one_line};
use crate::tools::ToolError;

struct Download {
    root: Folder,
    prefix_len: usize,
}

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
        let items = entries.into_iter().zip(places).map(item).collect();

        let directory = self.directory;
        let unwritable = |cause| {
            ToolError::Wrong(format!(
                "cannot write to the folder {directory:?} ({cause}); check it and its permissions"
            ))
        };
        let mut download =
            Download { root: Folder::create(directory).map_err(unwritable)?, prefix_len: self.prefix.len() };
        self.transfer(&mut download, items, &mut report);
        download.root.sync().map_err(unwritable)?;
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
        let Err(cause) = self.root.save(&names, &bytes[..len]) else { return End::Copied(len as u64) };
        let text = format!("cannot write {:?} ({cause})", OsStr::from_bytes(&names.join(&b'/')));
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::ReadOnlyFilesystem => {
                End::Hopeless(text)
            }
            _ => End::Failed(text),
        }
    }
}
