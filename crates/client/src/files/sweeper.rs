//! Finding the uploads that no key names: their writers have died, or their files were replaced, deleted or
//! evicted by something that knows nothing of parts. Each node does this for the keys of its own shards.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::commit::{Store, reclaim};
use crate::{Client, Error, Version};
use nvmerail_proto::parts::{UPLOADS, UploadId};

/// What a node holds of one upload.
#[derive(Default)]
struct Share {
    has_record: bool,
    /// One more than the highest number of a part.
    parts: u32,
}

/// What one pass leaves for the next.
pub struct Sweeper {
    timeout: Duration,
    /// For each upload of the last pass: the version of its record, and when that was first seen.
    records: HashMap<UploadId, (Version, Instant)>,
    is_needed: bool,
}

impl Sweeper {
    /// It aborts an upload whose record has not changed for `timeout`.
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, records: HashMap::new(), is_needed: true }
    }

    /// `false` after a pass that saw all keys, and no upload among them.
    pub fn is_needed(&self) -> bool {
        self.is_needed
    }

    /// Goes on past an upload that it cannot judge. Returns the first error.
    pub fn pass(&mut self, client: &mut Client, shards: &[usize]) -> Result<(), Error> {
        let (mut shares, mut errors) = (HashMap::<_, Share>::new(), Vec::new());
        client.list_what_is_left_of(
            |shard| shards.contains(&shard),
            UPLOADS,
            &mut errors,
            |entry| {
                let Some((upload, number)) = UploadId::of_key(&entry.key) else { return };
                let share = shares.entry(upload).or_default();
                share.has_record |= number.is_none();
                share.parts = share.parts.max(number.map_or(0, |number| number.saturating_add(1)));
            },
        );
        self.is_needed = !(shares.is_empty() && errors.is_empty());
        self.records.retain(|upload, _| shares.contains_key(upload));
        errors.extend(
            shares.into_iter().filter_map(|(upload, share)| self.judge(client, upload, &share).err()),
        );
        errors.into_iter().next().map_or(Ok(()), Err)
    }

    fn judge(&mut self, client: &mut Client, upload: UploadId, share: &Share) -> Result<(), Error> {
        if !share.has_record {
            // The node that holds the record judges it.
            let is_aborted = client.stat(upload.record_key())?.is_none();
            return if is_aborted { client.delete_parts(upload, share.parts) } else { Ok(()) };
        }
        let known = self.records.get(&upload).copied();
        let abandoned =
            known.filter(|(_, since)| since.elapsed() >= self.timeout).map(|(version, _)| version);
        if let Some(version) = reclaim(client, upload, share.parts, abandoned)?
            && known.is_none_or(|(known, _)| known != version)
        {
            self.records.insert(upload, (version, Instant::now()));
        }
        Ok(())
    }
}
