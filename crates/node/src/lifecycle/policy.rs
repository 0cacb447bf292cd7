//! Keeping a store's drive from being served in a cache, which would evict its values, unless the operator says so.

use super::error::Cause;
use crate::worker::least_free_pages;
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::text::count;
use nvmerail_store::Recovered;

/// Comes before a drive is mounted in a cache, since that records it as a cache's.
pub(super) fn check_may_evict(name: &str, found: &Recovered) -> Result<(), Cause> {
    let (keys, capacity) = (count(found.usage.keys, "key"), found.superblock.layout.data_pages());
    let what = match found.superblock.when_full {
        _ if found.usage.keys == 0 => return Ok(()),
        Some(WhenFull::Evict) => return Ok(()),
        Some(_) => format!("holds {keys} of a store"),
        None if capacity - found.usage.pages < least_free_pages(capacity) => {
            "is from an earlier release, and fuller than a cache leaves it".to_owned()
        }
        // Format 1 does not say which it is, and a cache must get through its upgrade unattended.
        None => {
            tracing::warn!(
                drive = name,
                "drive {name} is taken for a cache's, as the config says, so its {keys} may be evicted"
            );
            return Ok(());
        }
    };
    Err(Cause::Membership(format!(
        "`when_full` is \"evict\", but drive {name} {what}, so it was left unchanged; to keep every value, set that to \
         \"refuse\", or to let values be evicted from now on, run `nvmerail make-cache` with the node stopped"
    )))
}
