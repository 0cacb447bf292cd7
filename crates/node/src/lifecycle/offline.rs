//! Changes to a node that is not running. Each runs it for that long, with no listeners.

use std::sync::Arc;

use super::error::Cause;
use super::launch::{StoreToCache, launch, start_local};
use super::replace::{find_in_config, no_other_drive};
use super::{Node, NodeError, mount};
use crate::config::Config;
use nvmerail_device::Access;
use nvmerail_proto::config::{ConfigError, WhenFull};
use nvmerail_proto::text::count;
use nvmerail_proto::wire::{Replacement, Resize, ResizePlan};
use nvmerail_store::Usage;

/// Records on a stopped node's drives that they are a cache's, so that it starts with `when_full = "evict"`.
/// From then on its values may be evicted.
pub fn make_cache(config: &Config) -> Result<(), NodeError> {
    if config.when_full != WhenFull::Evict {
        return Err(ConfigError::setting("when_full", "is not \"evict\"; set it to that first").into());
    }
    for shard in mount::open(config, Access::Read, &mut Vec::new())? {
        for (_, found) in shard.scan()?.recovered {
            if let Some(what) =
                found.usage.pinned_excess(&Usage::default(), &found.superblock.layout, u64::MAX)
            {
                let position = found.superblock.position;
                let problem = format!(
                    "cannot be \"evict\", since pinned values take over a quarter of the {what} of the drive in position {position}; run the node as a store, and delete some or write them again unpinned"
                );
                return Err(ConfigError::setting("when_full", problem).into());
            }
        }
    }
    launch(config, Some(Arc::new(|_: &_, _| Vec::new())), StoreToCache::Allow)?.stop()
}

pub fn replace_offline(config: &Config, replacement: &Replacement) -> Result<usize, NodeError> {
    let (shard, new) = find_in_config(config, &replacement.drive)?;
    if let Ok(scan) = mount::open(config, Access::Read, &mut Vec::new()).and_then(|all| all[shard].scan())
        && let Some((_, found)) =
            scan.recovered.iter().find(|(id, _)| config.shards[shard].drives[id.0] == *new)
    {
        let (position, keys) = (found.superblock.position, count(found.usage.keys, "key"));
        let problem = format!(
            "drive {new} holds position {position} with {keys} and is sound, so there is nothing to replace"
        );
        return Err(Cause::Replace(problem).into());
    }
    // Whatever the new drive holds must not stop the start.
    let mut others = config.clone();
    others.shards[shard].drives.retain(|drive| drive != new);
    if others.shards[shard].drives.is_empty() {
        return Err(no_other_drive(shard).into());
    }
    let node = start_local(&others, Arc::new(|_: &_, _| Vec::new()))?;
    let position = node.admin.lock().replace(config, replacement)?;
    node.stop().map(|()| position)
}

/// Begins to add or remove a drive. The keys move for as long as the node that it returns runs, and from its next start on.
pub fn resize_offline(config: &Config, order: &Resize) -> Result<(Node, ResizePlan), NodeError> {
    let node = start_local(config, Arc::new(|_: &_, _| Vec::new()))?;
    let plan = node.admin.lock().resize(config, order)?;
    Ok((node, plan))
}
