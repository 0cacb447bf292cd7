//! The drives that a ring's device has, and how many operations each of them has.
//!
//! A detached drive stays open until its last operation has ended. An entry that names a plain
//! descriptor could otherwise reach whatever file is opened next.

use std::sync::Arc;

use crate::kernel::KernelDrive;
use crate::{DRIVE_DEPTH, DriveId};
use nvmerail_proto::limits::MAX_MOUNTS;

#[derive(Clone, Default)]
struct Place {
    drive: Option<Arc<KernelDrive>>,
    is_attached: bool,
    depth: usize,
}

pub struct Roster(Vec<Place>);

impl Roster {
    pub fn new() -> Self {
        Self(vec![Place::default(); MAX_MOUNTS])
    }

    pub fn attach(&mut self, id: DriveId, drive: &Arc<KernelDrive>) {
        self.0[id.0] = Place { drive: Some(Arc::clone(drive)), is_attached: true, depth: 0 };
    }

    /// Returns whether that closed the drive.
    pub fn detach(&mut self, id: DriveId) -> bool {
        self.0[id.0].is_attached = false;
        self.close_if_done(id)
    }

    /// Counts one more operation, unless the drive is full or detached.
    pub fn admit(&mut self, id: DriveId) -> bool {
        let place = &mut self.0[id.0];
        let has_room = place.is_attached && place.depth < DRIVE_DEPTH;
        place.depth += usize::from(has_room);
        has_room
    }

    /// Counts an operation's end. Returns whether that closed the drive.
    pub fn dismiss(&mut self, id: DriveId) -> bool {
        self.0[id.0].depth -= 1;
        self.close_if_done(id)
    }

    fn close_if_done(&mut self, id: DriveId) -> bool {
        let Place { drive, is_attached, depth } = &mut self.0[id.0];
        !*is_attached && *depth == 0 && drive.take().is_some()
    }

    /// The drive of an operation that has been admitted.
    pub fn drive(&self, id: DriveId) -> &KernelDrive {
        self.0[id.0].drive.as_ref().expect("a drive is open while it has operations")
    }

    /// No one waits for the operations of a drive that is not.
    pub fn is_attached(&self, id: DriveId) -> bool {
        self.0[id.0].is_attached
    }

    pub fn has_awaited(&self) -> bool {
        self.0.iter().any(|place| place.is_attached && place.depth > 0)
    }
}
