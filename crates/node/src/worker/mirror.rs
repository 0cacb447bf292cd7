//! Writing the same pages to both copies of a journal or a checkpoint.

use super::context::Context;
use super::queues::Tag;
use nvmerail_device::{Command, DriveId};
use nvmerail_proto::limits::PAGE;
use nvmerail_store::Mirrored;
use nvmerail_sys::memory::Buf;

/// It owns its buffers for good, so that metadata never waits for memory that requests hold.
pub struct Mirror {
    drive: DriveId,
    tag: fn(usize) -> Tag,
    bufs: [Option<Buf>; 2],
    /// What is on its way, and what follows it when a write runs over the end of the ring.
    unwritten: Option<Unwritten>,
    /// For each copy, whether a full file system refused its last write.
    lacks_space: [bool; 2],
}

struct Unwritten {
    area: Mirrored,
    /// The place in the area of the buffers' first page.
    first: u64,
    pages: std::ops::Range<usize>,
}

impl Mirror {
    pub fn new(drive: DriveId, tag: fn(usize) -> Tag, bufs: [Buf; 2]) -> Self {
        Self { drive, tag, bufs: bufs.map(Some), unwritten: None, lacks_space: [false; 2] }
    }

    pub fn is_idle(&self) -> bool {
        self.unwritten.is_none()
    }

    /// The write then waits for [`retry`](Self::retry).
    pub fn lacks_space(&self) -> bool {
        self.lacks_space.contains(&true)
    }

    pub fn retry(&mut self, cx: &mut Context) {
        if let Some(refused) = self.unwritten.take_if(|_| self.bufs.iter().all(Option::is_some)) {
            self.submit(refused, cx);
        }
    }

    /// Where to put the pages for the next [`write`](Self::write).
    pub fn pages(&mut self) -> &mut [u8] {
        self.bufs[0].as_mut().expect("only an idle mirror is filled")
    }

    pub fn write(&mut self, area: Mirrored, first: u64, pages: usize, cx: &mut Context) {
        let [Some(filled), Some(copy)] = &mut self.bufs else {
            unreachable!("only an idle mirror is written")
        };
        copy[..pages * PAGE].copy_from_slice(&filled[..pages * PAGE]);
        self.submit(Unwritten { area, first, pages: 0..pages }, cx);
    }

    fn submit(&mut self, Unwritten { area, first, pages }: Unwritten, cx: &mut Context) {
        let (places, count) = area.run(first + pages.start as u64, pages.len());
        let end = pages.start + count;
        for (copy, buf) in self.bufs.iter_mut().filter_map(Option::take).enumerate() {
            let write = Command::Write(places[copy], buf.slice(pages.start * PAGE..end * PAGE));
            cx.submit(self.drive, (self.tag)(copy), write);
        }
        self.unwritten = Some(Unwritten { area, first, pages });
    }

    pub fn on_written(&mut self, copy: usize, buf: Option<Buf>, lacks_space: bool, cx: &mut Context) {
        (self.bufs[copy], self.lacks_space[copy]) = (buf, lacks_space);
        let is_written = self.bufs.iter().all(Option::is_some) && !self.lacks_space();
        if let Some(Unwritten { area, first, pages }) = self.unwritten.take_if(|_| is_written) {
            let end = pages.start + area.run(first + pages.start as u64, pages.len()).1;
            if end < pages.end {
                self.submit(Unwritten { area, first, pages: end..pages.end }, cx);
            }
        }
    }
}
