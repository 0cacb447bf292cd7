//! Reading every record of a drive that no node is serving. It writes nothing.

use std::collections::BTreeMap;

use crate::recovery::Recovered;
use crate::{Record, RecordHeader, StoreError, Value};
use nvmerail_device::{Disk, IoError};
use nvmerail_proto::limits::MAX_RECORD;

/// Each damaged key, with the first thing found wrong with it.
pub type Damaged = BTreeMap<Box<[u8]>, String>;

/// Reads in the drive's own order, and neighbours together. `progress` gets the bytes of each read.
pub fn inspect(
    disk: &mut dyn Disk,
    found: &Recovered,
    progress: impl Fn(usize),
) -> Result<Damaged, StoreError> {
    let mut records: Vec<(Record, Value)> = Vec::new();
    found.index.for_each(|value| records.extend(value.records().map(|record| (record, value.hold()))));
    records.sort_unstable_by_key(|(record, _)| record.extent.start);

    let (mut damaged, mut bytes, mut rest) = (Damaged::new(), vec![0; MAX_RECORD], &records[..]);
    while let Some((first, _)) = rest.first() {
        let place = |record: &Record| {
            let start = (record.extent.start - first.extent.start).buffer_len();
            start..start + record.extent.pages.buffer_len()
        };
        let run;
        (run, rest) = rest.split_at(rest.partition_point(|(record, _)| place(record).end <= MAX_RECORD));
        let together = disk.read(first.extent.start, &mut bytes[..place(&run[run.len() - 1].0).end]);
        for (record, value) in run {
            let bytes = &mut bytes[place(record)];
            // One bad sector must not cost its neighbours.
            let problem = match together.or_else(|_| disk.read(record.extent.start, bytes)) {
                Ok(()) => {
                    let header = RecordHeader::of(found.superblock.drive, value, record);
                    header.check_whole(bytes).err().map(|damage| damage.to_string())
                }
                Err(IoError::TimedOut) => return Err(IoError::TimedOut.into()),
                Err(error) => Some(format!("it cannot be read: {error}")),
            };
            problem.into_iter().for_each(|problem| _ = damaged.entry(value.key().into()).or_insert(problem));
            progress(bytes.len());
        }
    }
    Ok(damaged)
}
