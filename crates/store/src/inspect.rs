//! Reading every record of a drive that no node is serving. It writes nothing.

use std::collections::BTreeMap;

use crate::recovery::Recovered;
use crate::{Record, RecordCheck, SortKey, StoreError, Summary, ValueBuf};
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
    let (mut records, mut scattered) = (Vec::<(Record, Summary)>::new(), Vec::new());
    found.index.for_each(|value| {
        let summary = value.summary(SortKey::of(value.key()));
        match value.is_headerless() && value.extents().len() > 1 {
            true => scattered.push((ValueBuf::from(&*value), summary)),
            false => records.extend(value.records().map(|record| (record, summary))),
        }
    });
    records.sort_unstable_by_key(|(record, _)| record.extent.start);

    let mut damaged = Damaged::new();
    let mut judge = |value: &Summary, record: &Record, read: Result<(), IoError>, bytes: &[u8]| {
        progress(bytes.len());
        let problem = match read {
            Ok(()) => match (RecordCheck { drive: found.superblock.drive, value, record }).check_whole(bytes)
            {
                Ok(()) => return Ok(()),
                Err(damage) => damage.to_string(),
            },
            Err(IoError::TimedOut) => return Err(IoError::TimedOut),
            Err(error) => format!("it cannot be read: {error}"),
        };
        found.index.with_version(value.sort_key, value.version, |value| {
            _ = damaged.entry(value.key().into()).or_insert(problem)
        });
        Ok(())
    };

    let (mut bytes, mut rest) = (vec![0; MAX_RECORD], &records[..]);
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
            judge(value, record, together.or_else(|_| disk.read(record.extent.start, bytes)), bytes)?;
        }
    }
    for (value, summary) in scattered {
        let bytes = &mut bytes[..value.pages().buffer_len()];
        let read = value.records().try_for_each(|record| {
            disk.read(record.extent.start, &mut bytes[record.offset.0..][..record.extent.pages.buffer_len()])
        });
        judge(&summary, &value.record_after(None).expect("it has several"), read, bytes)?;
    }
    Ok(damaged)
}
