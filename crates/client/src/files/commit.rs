//! Making a key name an upload, and freeing the parts of an upload that no key names.
//!
//! Any of those who run this may stop at any point, for any time, or for good. No rule below depends on a clock.
//!
//! Invariants:
//! - A record exists before the first part, and changes only by compare-and-swap. Deleting it aborts the
//!   upload, which works on a full drive too. Parts are deleted only after that.
//! - A list replaces only the version that its claim names. Before an abort, that version has been rewritten,
//!   so no list without parts ever replaces a value.
//! - A list counts only once its claim has been marked as committed. That changes the record, and so fails any
//!   abort which was decided without having seen the list.

use super::record::{Claim, Record};
use super::{File, check};
use crate::{Condition, Error, ErrorKind, Version};
use nvmerail_proto::parts::{PartList, UploadId};
use nvmerail_proto::text::{Escaped, hex};
use nvmerail_proto::wire::Retention;

/// The operations that this is made of, so that a simulation can decide their order.
pub trait Store {
    fn get(&mut self, key: &[u8]) -> Result<Option<(Vec<u8>, Version)>, Error>;
    fn open(&mut self, key: &[u8]) -> Result<Option<File>, Error>;
    /// Stores an upload's record, which keeps any pin that it has.
    fn put(&mut self, key: &[u8], value: &[u8], condition: Condition) -> Result<Version, Error>;
    /// Stores its first version.
    fn create(&mut self, key: &[u8], value: &[u8], is_pinned: bool) -> Result<Version, Error>;
    fn put_list(
        &mut self,
        key: &[u8],
        list: &PartList,
        condition: Condition,
        retention: Retention,
    ) -> Result<Version, Error>;
    /// Gives the same value a new version, unless it has been replaced.
    fn rewrite(&mut self, file: &File) -> Result<Version, Error>;
    fn delete(&mut self, key: &[u8], condition: Condition) -> Result<bool, Error>;
    fn delete_parts(&mut self, upload: UploadId, parts: u32) -> Result<(), Error>;
}

/// Turns a lost race into `None`.
fn unless_overtaken<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.kind() == ErrorKind::ConditionFailed => Ok(None),
        other => other.map(Some),
    }
}

pub fn aborted(key: &[u8]) -> Error {
    let problem = format!(
        "key \"{}\" is unchanged, since its new parts were freed: their writer had been silent for longer than \
         the node's `upload_timeout`, a cache evicted them, or the file to copy was deleted; try again",
        Escaped(key)
    );
    Error::new(ErrorKind::Unavailable, problem)
}

pub fn begin(store: &mut impl Store, upload: UploadId, is_pinned: bool) -> Result<(), Error> {
    store.create(&upload.record_key(), &Record::default().encode(), is_pinned).map(drop)
}

/// Shows that the writer of an open upload is alive. Returns `false` if it has been aborted.
pub fn keep_open(store: &mut impl Store, upload: UploadId) -> Result<bool, Error> {
    // No one else writes an open record.
    let written = store.put(&upload.record_key(), &Record::default().encode(), Condition::IfPresent);
    Ok(unless_overtaken(written)?.is_some())
}

/// For the writer of an upload that no list has ever named.
pub fn abort(store: &mut impl Store, upload: UploadId, parts: u32) -> Result<(), Error> {
    store.delete(&upload.record_key(), Condition::Always)?;
    store.delete_parts(upload, parts)
}

fn read_record(store: &mut impl Store, upload: UploadId) -> Result<Option<(Record, Version)>, Error> {
    let unknown =
        || Error::unreadable(format_args!("upload {} has a newer kind of record; upgrade", hex(upload.0)));
    let decode = |(bytes, version): (Vec<u8>, _)| Ok((Record::decode(&bytes).ok_or_else(unknown)?, version));
    store.get(&upload.record_key())?.map(decode).transpose()
}

/// Returns `false` if the upload has been aborted.
fn amend(store: &mut impl Store, upload: UploadId, change: impl Fn(&mut Record)) -> Result<bool, Error> {
    while let Some((mut record, version)) = read_record(store, upload)? {
        change(&mut record);
        let written = store.put(&upload.record_key(), &record.encode(), Condition::IfVersion(version));
        if unless_overtaken(written)?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Makes `key` hold the list. After any error but "outcome unknown", no list was written that is still there.
pub fn commit(
    store: &mut impl Store,
    list: &PartList,
    key: &[u8],
    condition: Condition,
    retention: Retention,
) -> Result<Version, Error> {
    let (old, sealed, version) = loop {
        let old = store.open(key)?;
        check(condition, key, old.as_ref())?;
        let replaces = old.as_ref().map(|old| old.stat.version);
        let sealed = Claim::Sealed { replaces };
        if !amend(store, list.upload, |record| record.add(key, sealed))? {
            return Err(aborted(key));
        }
        if let Some(version) =
            unless_overtaken(store.put_list(key, list, Claim::condition(replaces), retention))?
        {
            break (old, sealed, version);
        }
    };
    let in_doubt = |error| Error::in_doubt(key, error);
    let mark = |record: &mut Record| {
        record.remove(key, sealed);
        record.add(key, Claim::Committed);
    };
    // Nothing can stop a list from taking a key that has no value, so it is taken back if its parts are gone.
    if !amend(store, list.upload, mark).map_err(in_doubt)?
        && unless_overtaken(store.delete(key, Condition::IfVersion(version))).map_err(in_doubt)? == Some(true)
    {
        return Err(aborted(key));
    }
    release(store, old);
    Ok(version)
}

/// Frees the parts of a file whose key has just been written or deleted, unless another key names them.
pub fn release(store: &mut impl Store, old: Option<File>) {
    if let Some(list) = old.and_then(|old| old.list)
        && let Err(error) = reclaim(store, list.upload, list.parts(), None)
    {
        tracing::debug!("the parts of a file are left to the node's sweeper: {error}");
    }
}

/// Frees the first `parts` parts of an upload if no key names it, and none still can. A writer that may still be at work is
/// waited for, unless the record has the version `abandoned`.
///
/// Returns the version of a record that it has kept.
pub fn reclaim(
    store: &mut impl Store,
    upload: UploadId,
    parts: u32,
    abandoned: Option<Version>,
) -> Result<Option<Version>, Error> {
    'again: while let Some((mut record, version)) = read_record(store, upload)? {
        let (unchanged, mut is_awaited, mut in_danger) =
            (Condition::IfVersion(version), record.claims.is_empty(), Vec::new());
        let mut lapsed = Vec::new();
        for (key, claim) in &record.claims.clone() {
            let found = store.open(key)?;
            if found.as_ref().and_then(|file| file.list).is_some_and(|list| list.upload == upload) {
                if lapsed.is_empty() {
                    return Ok(Some(version));
                }
                // So that a file which is renamed again and again keeps a short record.
                record.claims.retain(|claim| !lapsed.contains(claim));
                return Ok(unless_overtaken(store.put(&upload.record_key(), &record.encode(), unchanged))?
                    .or(Some(version)));
            }
            match *claim {
                Claim::Sealed { replaces: None } => is_awaited = true,
                Claim::Sealed { replaces } if found.as_ref().map(|file| file.stat.version) == replaces => {
                    is_awaited = true;
                    in_danger.extend(found);
                }
                _ => lapsed.push((key.clone(), *claim)),
            }
        }
        if is_awaited && abandoned != Some(version) {
            return Ok(Some(version));
        }
        for file in &in_danger {
            if unless_overtaken(store.rewrite(file))?.is_none() {
                continue 'again;
            }
        }
        if unless_overtaken(store.delete(&upload.record_key(), unchanged))?.is_some() {
            break;
        }
    }
    store.delete_parts(upload, parts).map(|()| None)
}
