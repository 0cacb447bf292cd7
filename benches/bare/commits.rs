//! Group commit: write the data, flush, write the journal, flush. One flush may serve two batches.

use std::mem::{replace, take};

use super::drive::{Done, Drive};

/// How many PUTs are at each stage.
#[derive(Default)]
pub struct Commits {
    written: usize,
    /// Those whose data the flush in flight covers.
    flushing: Option<usize>,
    journaled: usize,
    journal_writes: usize,
}

impl Commits {
    /// Returns how many PUTs this has made durable.
    pub fn note(&mut self, done: &Done, drive: &mut Drive) -> usize {
        match done {
            Done::Read(_) => {}
            Done::Written => self.written += 1,
            Done::Journaled => self.journal_writes -= 1,
            Done::Flushed => {
                let durable = replace(&mut self.journaled, self.flushing.take().unwrap());
                if self.journaled > 0 {
                    drive.write_journal();
                    self.journal_writes = 2;
                }
                return durable;
            }
        }
        0
    }

    pub fn flush_if_due(&mut self, drive: &mut Drive) {
        if self.flushing.is_none() && self.journal_writes == 0 && self.written + self.journaled > 0 {
            self.flushing = Some(take(&mut self.written));
            drive.flush();
        }
    }
}
