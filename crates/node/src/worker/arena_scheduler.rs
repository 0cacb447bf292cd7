//! Sharing one worker's arena among its requests, so that no stalled client or frozen drive starves the rest.
//!
//! Invariants:
//! - Shares are measured against what is free, so each stalled client or frozen drive gets less than the one before.
//! - The first buffer is always within a share, however small the arena.
//! - Background work takes only memory that no request could need, but for the little that overdue scrubs claim.

use std::sync::Arc;

use super::bulk_writes::SMALL_IO;
use super::clients::Clients;
use super::progress::Resource;
use super::queues::{Load, Queues};
use super::waiting::{Waiter, Waiting};
use nvmerail_device::DriveId;
use nvmerail_proto::limits::MAX_RECORD;
use nvmerail_server::ClientId;
use nvmerail_sys::memory::{Arena, Buf, Quota};

/// A connection may hold this many times what is free: alone, three quarters of the arena.
const CLIENT_SHARE: usize = 3;

/// Small reads may exceed a drive's share by one part in this many.
const SMALL_READS_PART: usize = 4;

/// Reads that reach an idle drive together finish together, and the network would wait for all of them.
/// So they start with a part of the drive's share, which grows as they finish.
#[inline(always)]
fn slow_start(per_drive: usize, load: Load) -> usize {
    per_drive / 4 + load.completed / 32
}

/// What a buffer is taken for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Read(DriveId),
    Write(DriveId),
    Reply,
    /// For a GET that has waited for a repair. Later replies of its connection may hold that one's share, and wait for it.
    Reread,
}

pub struct ArenaScheduler {
    pub arena: Arena,
    /// For the heap, where the buffers of slow clients are spilled.
    pub quota: Arc<Quota>,
    pub waiting: Waiting,
    pub has_several_drives: bool,
    /// More at a drive would not make it faster. Buffers would leave the cache before their turn, and
    /// behind slow clients a healthy one would wait for a full arena at every record.
    pub per_drive: usize,
}

impl ArenaScheduler {
    /// Whether requests wait for memory, or would if some had not been spilled.
    #[inline(always)]
    pub fn is_contended(&self) -> bool {
        self.is_memory_wanted() || self.arena.has_spilled()
    }

    #[inline(always)]
    fn is_memory_wanted(&self) -> bool {
        !self.waiting.is_empty() && self.waiting.is_contended(self.drives_lack_memory())
    }

    /// If not, a request that waits for its drive's share only waits for the drive.
    pub fn drives_lack_memory(&self) -> bool {
        self.drive_share() < self.per_drive || self.has_slow_clients()
    }

    #[inline(always)]
    fn drive_share(&self) -> usize {
        if self.has_several_drives { self.per_drive.min(self.arena.free_bytes()) } else { self.per_drive }
    }

    /// Whether slow clients have had their buffers spilled, or little heap is left for that.
    pub fn has_slow_clients(&self) -> bool {
        self.arena.has_spilled() || self.quota.is_short()
    }

    #[inline(always)]
    pub fn take(
        &mut self,
        len: usize,
        client: ClientId,
        clients: &Clients,
        purpose: Purpose,
        queues: &Queues,
    ) -> Result<Buf, Resource> {
        let (account, free) = (&clients.get(client).account, self.arena.free_bytes());
        let mut client_share = CLIENT_SHARE * free;
        let drive_share = self.drive_share();
        if self.is_contended() {
            // Stalled clients then hold little each, so that many are detected at once.
            client_share = client_share.min(self.arena.region().size() / clients.active());
        }
        // Waiting for its drive, a client that has just caught up would lose its buffer to a stalled one.
        let has_caught_up = matches!(self.waiting.turn, Some(Resource::ClientShare(_)))
            && account.held() == 0
            && self.has_slow_clients();
        let exceeds = |held: usize, share: usize| held > 0 && held + len > share;
        let mut check = |resource, is_short: bool| {
            if is_short || self.waiting.must_queue_for(resource) { Err(resource) } else { Ok(()) }
        };
        if !matches!(purpose, Purpose::Reread) {
            check(
                Resource::ClientShare(client),
                exceeds(account.held(), client_share) || account.has_spilled(),
            )?;
        }
        if let (Purpose::Read(drive) | Purpose::Write(drive), false) = (purpose, has_caught_up) {
            let load = queues.load(drive);
            let is_early = matches!(purpose, Purpose::Read(_))
                && load.queued - load.collected > slow_start(self.per_drive, load);
            // Bulk writes keep the drive's share full, and a small read must not wait behind all of them.
            let passes = |_: &Resource| {
                matches!(purpose, Purpose::Read(_))
                    && len <= SMALL_IO
                    && queues.has_bulk_writes(drive)
                    && load.small + len <= drive_share / SMALL_READS_PART
            };
            let outcome = check(Resource::DriveShare(drive), is_early || exceeds(load.queued, drive_share));
            outcome.err().filter(|resource| !passes(resource)).map_or(Ok(()), Err)?;
        }
        check(Resource::Arena, false)?;
        self.arena.take_for(len, account).ok_or(Resource::Arena)
    }

    /// Takes memory for background work, unless a request might have to wait because of it.
    pub fn take_if_spare(&self, len: usize) -> Option<Buf> {
        let is_spare = !self.is_memory_wanted() && self.arena.free_bytes() >= 2 * MAX_RECORD;
        is_spare.then(|| self.arena.take(len)).flatten()
    }

    /// While stalled clients fill the queues, a request that is midway through its value goes first.
    pub fn wait_for(&mut self, resource: Resource, waiter: Waiter, is_midway: bool) {
        self.waiting.push(resource, waiter, is_midway && self.has_slow_clients());
    }
}
