//! Files of any size. A small one is a plain value. A large one is cut into parts, each a value under a key
//! of its own, and its own key holds their list.

mod background;
mod commit;
mod reader;
mod record;
#[cfg(test)]
mod simulation;
mod sweeper;
mod writer;

pub use sweeper::Sweeper;
pub use writer::FileWriter;

use self::commit::{Store, commit};
use crate::blocking::optional;
use crate::{Client, Condition, Error, ErrorKind, Expiry, Operation, Stat, Version};
use nvmerail_proto::limits::{CHUNK, narrow};
use nvmerail_proto::parts::{PartList, UploadId};
use nvmerail_proto::text::Escaped;
use nvmerail_proto::wire::{Op, Retention};

/// The largest file that is stored as a plain value, in bytes.
pub const MAX_PLAIN_FILE: usize = 64 * CHUNK;
/// The parts that a reader or a writer has in memory.
const WINDOW: usize = 32;
const DELETES_AT_ONCE: usize = 4096;

/// One version of what a key holds, whether that is a plain value or a file in parts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    key: Vec<u8>,
    stat: Stat,
    list: Option<PartList>,
}

impl File {
    /// Its version, and the size of all of it.
    pub fn stat(&self) -> Stat {
        self.stat
    }

    /// Whether it is stored in parts.
    pub fn is_in_parts(&self) -> bool {
        self.list.is_some()
    }

    /// Fails unless `condition` holds for this version.
    pub fn check(&self, condition: Condition) -> Result<(), Error> {
        check(condition, &self.key, Some(self))
    }

    fn is_current(&self) -> Condition {
        Condition::IfVersion(self.stat.version)
    }
}

fn check(condition: Condition, key: &[u8], found: Option<&File>) -> Result<(), Error> {
    let stat = found.map(File::stat);
    condition
        .holds_for(stat.map(|stat| stat.version))
        .then_some(())
        .ok_or_else(|| Error::condition_failed(key, stat))
}

impl Client {
    /// Finds what a key holds, so that it can be [read](Self::read); `None` if it has no value.
    pub fn open(&mut self, key: impl AsRef<[u8]>) -> Result<Option<File>, Error> {
        let key = key.as_ref();
        let operation = Operation::new(Op::GetPartList, key, Some(self.staging(0)?));
        optional(self.call_staged(operation, |outcome, bytes| {
            let unknown = || {
                Error::unreadable(format_args!(
                    "key \"{}\" has a newer kind of parts; upgrade the client",
                    Escaped(key)
                ))
            };
            let list =
                (!bytes.is_empty()).then(|| PartList::decode(bytes).ok_or_else(unknown)).transpose()?;
            let stat = Stat { version: outcome.version, size: list.map_or(outcome.size, |list| list.size) };
            Ok(File { key: key.to_vec(), stat, list })
        }))
    }

    /// Deletes a key if `condition` holds, and returns what it held. Unlike [`delete`](Self::delete), it frees
    /// the parts of a file at once, instead of leaving that to the node.
    pub fn remove(&mut self, key: impl AsRef<[u8]>, condition: Condition) -> Result<Option<Stat>, Error> {
        let old = self.open(&key)?;
        let deleted = optional(self.call(Operation::delete(key.as_ref()).only(condition)).result)?;
        commit::release(self, old);
        Ok(deleted.map(Stat::from))
    }

    /// Makes `to` hold the same bytes as `file`, with its time of expiry and its pin. A file in parts is not copied, but shares them.
    pub fn copy(&mut self, file: &File, to: impl AsRef<[u8]>) -> Result<Version, Error> {
        let lifetime = self.lifetime(&file.key)?.unwrap_or_default();
        let expiry = lifetime.expires_at().map_or(Expiry::Never, Expiry::At);
        let retention = Retention { is_pinned: lifetime.is_pinned(), ..Retention::of(expiry) };
        if let Some(list) = &file.list {
            return commit(self, list, to.as_ref(), Condition::Always, retention);
        }
        let old = self.open(&to)?;
        self.copy_plain(file, to.as_ref(), Condition::Always, retention)
            .inspect(|_| commit::release(self, old))
    }

    /// [Copies](Self::copy) a file, and then removes it unless it has been replaced. If that is cut short, it
    /// may be left under both keys.
    pub fn rename(&mut self, file: &File, to: impl AsRef<[u8]>) -> Result<Version, Error> {
        if file.key == to.as_ref() {
            return Ok(file.stat.version);
        }
        let version = self.copy(file, to)?;
        match self.remove(&file.key, file.is_current()) {
            Err(error) if error.kind() != ErrorKind::ConditionFailed => Err(error),
            _ => Ok(version),
        }
    }

    fn copy_plain(
        &mut self,
        file: &File,
        to: &[u8],
        condition: Condition,
        retention: Retention,
    ) -> Result<Version, Error> {
        let len = narrow(file.stat.size);
        let read = Operation::get(&file.key, self.buffers(1, len)?.remove(0)).only(file.is_current());
        let done = self.call(read);
        done.result.map_err(|error| self.explain(file, error))?;
        let buffer = done.buffer.expect("a read that succeeds gives its buffer back");
        Ok(self.call(Operation::put(to, buffer, len).only(condition).retained(retention)).result?.version)
    }
}

impl Store for Client {
    fn get(&mut self, key: &[u8]) -> Result<Option<(Vec<u8>, Version)>, Error> {
        Ok(Client::get(self, key)?.map(|value| (value.bytes, value.version)))
    }

    fn open(&mut self, key: &[u8]) -> Result<Option<File>, Error> {
        Client::open(self, key)
    }

    fn put(&mut self, key: &[u8], value: &[u8], condition: Condition) -> Result<Version, Error> {
        let put = Operation::put_upload(key, value.to_vec().into(), value.len());
        Ok(self.call(put.only(condition).retained(Retention::KEEP)).result?.version)
    }

    fn create(&mut self, key: &[u8], value: &[u8], is_pinned: bool) -> Result<Version, Error> {
        let put = Operation::put_upload(key, value.to_vec().into(), value.len()).only(Condition::IfAbsent);
        Ok(self.call(if is_pinned { put.pinned() } else { put }).result?.version)
    }

    fn put_list(
        &mut self,
        key: &[u8],
        list: &PartList,
        condition: Condition,
        retention: Retention,
    ) -> Result<Version, Error> {
        Ok(self.call(Operation::put_part_list(key, list).only(condition).retained(retention)).result?.version)
    }

    fn rewrite(&mut self, file: &File) -> Result<Version, Error> {
        match &file.list {
            Some(list) => self.put_list(&file.key, list, file.is_current(), Retention::KEEP),
            None => self.copy_plain(file, &file.key, file.is_current(), Retention::KEEP),
        }
    }

    fn delete(&mut self, key: &[u8], condition: Condition) -> Result<bool, Error> {
        self.delete_if(key, condition)
    }

    fn delete_parts(&mut self, upload: UploadId, parts: u32) -> Result<(), Error> {
        let mut first_error = None;
        for first in (0..parts).step_by(DELETES_AT_ONCE) {
            let keys =
                Vec::from_iter((first..parts).take(DELETES_AT_ONCE).map(|number| upload.part_key(number)));
            let done = self.call_all(keys.iter().map(|key| Operation::delete(key)));
            first_error = first_error.or(done.into_iter().find_map(|done| optional(done.result).err()));
            // One drive that is down must not keep the room of the others.
            if first_error.as_ref().is_some_and(|error| error.kind() != ErrorKind::Unavailable) {
                break;
            }
        }
        first_error.map_or(Ok(()), Err)
    }
}
