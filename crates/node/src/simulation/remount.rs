//! Bringing a simulated drive back while the clients go on, with the node's own `Mounter`.

use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use super::device::SimulatedDisk;
use super::medium::Presence;
use super::run::Run;
use crate::config::Config;
use crate::lifecycle::{Cause, Incoming};
use crate::worker::ShardState;
use nvmerail_device::{Disk, DriveId, DriveName, DriveQueue, Drives, OpenDrive};
use nvmerail_proto::config::Backend;
use nvmerail_store::StoreError;

/// A simulated device ignores the queue that it is handed, so any real drive's will do.
static ANY_DRIVE: LazyLock<OpenDrive> = LazyLock::new(|| {
    let file = tempfile::NamedTempFile::new().unwrap();
    let config = Config { backend: Backend::Sync, ..Config::default() }.device();
    let drives = Drives::open(&config, &[DriveName::Path(file.path().to_owned())], &mut Vec::new()).unwrap();
    drives.held().remove(0).1
});

pub struct Arriving<'a> {
    pub disk: SimulatedDisk,
    pub shard_state: Arc<ShardState>,
    pub random: fastrand::Rng,
    pub pause: &'a mut dyn FnMut() -> Result<(), Cause>,
}

impl Incoming for Arriving<'_> {
    fn name(&self) -> String {
        self.disk.id.0.to_string()
    }

    fn disk(&mut self) -> &mut dyn Disk {
        &mut self.disk
    }

    fn register(&mut self) -> Result<DriveId, Cause> {
        let mut ids = (self.disk.id.0..).step_by(self.disk.media.len()).map(DriveId);
        Ok(ids.find(|&id| self.shard_state.shard.try_drive(id).is_none()).unwrap())
    }

    fn open_queue(&self) -> Result<DriveQueue, Cause> {
        Ok(ANY_DRIVE.open_queue()?)
    }

    fn random(&mut self) -> u64 {
        self.random.u64(..)
    }

    fn pause(&mut self) -> Result<(), Cause> {
        (self.pause)()
    }
}

/// A frozen drive answers the recovery, while the workers' I/O is still stuck in it.
pub fn try_to_bring_back(run: &mut Run<'_>, position: usize) {
    let machine = &run.machine;
    if machine.shard_state().shard.serving(position).is_ok() {
        return;
    }
    let (media, record) = (Rc::clone(&machine.media), Rc::clone(&machine.record));
    let mounter = machine.mounter.clone().unwrap();
    let presence = media[position].borrow().presence;
    if presence == Presence::Gone {
        let mut medium = media[position].borrow_mut();
        medium.presence = Presence::Present;
        medium.cut_power();
    }
    let disk = SimulatedDisk { media, id: DriveId(position), ios_until_crash: usize::MAX };
    let (shard_state, random) = (Arc::clone(&mounter.shard_state), run.machine.random.fork());
    let pause = &mut || {
        run.step();
        Ok(())
    };
    let mut drive = Arriving { disk, shard_state, random, pause };
    let outcome = mounter.identify(&mut drive).and_then(|own| mounter.remount(&mut drive, own));
    let serving = run.machine.shard_state().shard.serving(position);
    assert!(serving.is_err() || serving.is_ok_and(|(_, drive)| drive.superblock.version == 2));
    record.count(match outcome {
        Ok(()) if presence == Presence::Frozen => "remounts that waited for stuck I/O",
        Ok(()) if presence == Presence::Gone => "remounts of pulled drives",
        Ok(()) => "remounts",
        Err(Cause::Store { error: StoreError::Io(_), .. }) => "remounts that failed",
        Err(error) => panic!("no fault explains that drive {position} stays out: {error}"),
    });
}
