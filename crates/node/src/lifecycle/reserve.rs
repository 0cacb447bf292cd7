//! Reserving the space of drive files. The metadata of all of them comes first, since a DELETE needs only that.

use std::io;
use std::ops::Range;

use super::error::Cause;
use nvmerail_device::{DriveFile, DriveId, DriveName, Drives, OpenDrive, PageCount, PageNo};
use nvmerail_proto::os_error::{NO_ROOM, explain, number};
use nvmerail_proto::text::Size;
use nvmerail_store::{BATCH_PAGES, Layout, Recovered};

/// The open drives, each with what is known of it.
pub(super) fn opened_with<T>(
    drives: &Drives,
    known: impl IntoIterator<Item = (DriveId, T)>,
) -> Vec<(OpenDrive, T)> {
    let held = drives.held();
    let open = |(id, known)| Some((held.iter().find(|(own, _)| *own == id)?.1.clone(), known));
    known.into_iter().filter_map(open).collect()
}

/// Refuses a drive whose metadata finds no space, and warns of one whose values may find none.
pub(super) fn before_format(drives: &[(OpenDrive, Layout)]) -> Result<(), Cause> {
    for (drive, file, layout) in files(drives) {
        let needed = layout.total_pages.bytes() - layout.data_bytes();
        let reserve = || {
            let has = layout.total_pages.bytes().saturating_sub(file.missing_bytes()?);
            // Trying what cannot succeed would fill the file system.
            if needed > has.saturating_add(file.free_bytes()?) {
                return Err(io::Error::from_raw_os_error(libc::ENOSPC));
            }
            metadata_steps(layout).into_iter().try_for_each(|pages| file.reserve(pages))
        };
        reserve().map_err(|cause| Cause::Unreserved { drive: drive.name().to_string(), needed, cause })?;
    }
    reserve_values(drives).iter().for_each(|note| tracing::warn!("{note}"));
    Ok(())
}

/// Returns a note for each drive that could not get all of its space. It serves all the same.
pub(super) fn before_serving(recovered: &[(OpenDrive, &Recovered)]) -> Vec<String> {
    let with_layout = |(drive, found): &(OpenDrive, &Recovered)| (drive.clone(), found.superblock.layout);
    let drives = &Vec::from_iter(recovered.iter().map(with_layout));
    let mut short = reserve_metadata(drives);
    if !short.is_empty() {
        // Deleted values still take space, which the metadata of any file on that file system can use.
        for (drive, found) in recovered {
            if let Some(Err(cause)) = drive.file().map(|file| file.release(found.free_ranges())) {
                let (drive, cause) = (drive.name().to_string(), explain(&cause, &[]));
                tracing::warn!(drive, "drive {drive} cannot give back the room of deleted values {cause}");
            }
        }
        short = reserve_metadata(drives);
    }
    let unsure = |name| {
        format!(
            "drive {name} has no room reserved for its metadata, so even a DELETE may get \"full\"; free some room on its file system, and restart the node"
        )
    };
    short.into_iter().map(unsure).chain(reserve_values(drives)).collect()
}

/// Returns the names of the drives that did not get all of it.
fn reserve_metadata(drives: &[(OpenDrive, Layout)]) -> Vec<&DriveName> {
    let mut steps: Vec<_> = files(drives)
        .flat_map(|(drive, _, layout)| {
            metadata_steps(layout).into_iter().enumerate().map(move |step| (step, drive))
        })
        .collect();
    // The drives take turns, so that each gets a part of what little space there may be.
    steps.sort_by_key(|((turn, _), _)| *turn);
    let mut short = Vec::new();
    for ((_, pages), drive) in steps {
        if !short.contains(&drive.name()) && drive.file().is_some_and(|file| file.reserve(pages).is_err()) {
            short.push(drive.name());
        }
    }
    short
}

fn files(drives: &[(OpenDrive, Layout)]) -> impl Iterator<Item = (&OpenDrive, DriveFile<'_>, &Layout)> {
    drives.iter().filter_map(|(drive, layout)| Some((drive, drive.file()?, layout)))
}

fn reserve_values(drives: &[(OpenDrive, Layout)]) -> Vec<String> {
    let note = |(drive, file, _): (&OpenDrive, DriveFile<'_>, _)| {
        let cause = file.reserve_all().err()?;
        let fix = match file.missing_bytes() {
            Ok(missing) if NO_ROOM.contains(&number(&cause)) => format!("make {} free there", Size(missing)),
            _ => "write the whole file before you format it, as `nvmerail init` does".to_owned(),
        };
        Some(format!(
            "drive {} is a sparse file, and PUTs get \"full\" once its file system is: its room cannot be reserved {}",
            drive.name(),
            explain(&cause, &[(NO_ROOM, &fix), (&[libc::EOPNOTSUPP], &fix)])
        ))
    };
    files(drives).filter_map(note).collect()
}

/// All pages of metadata, in the order of need: each area is written from its start.
fn metadata_steps(layout: &Layout) -> Vec<Range<PageNo>> {
    let mut steps = Vec::from(Layout::superblocks(layout.total_pages).map(|at| at..at + PageCount(1)));
    let areas = [layout.journal(), layout.checkpoint(0), layout.checkpoint(1)];
    let mut pages = PageCount(0)..PageCount(BATCH_PAGES as u64);
    while areas.iter().any(|area| pages.start < area.pages) {
        for area in areas.iter().filter(|area| pages.start < area.pages) {
            let end = pages.end.min(area.pages);
            steps.extend(area.copies.map(|at| at + pages.start..at + end));
        }
        pages = pages.end..pages.end + pages.end;
    }
    steps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_steps_cover_all_but_the_data_area_once() {
        for total_pages in [2048, 1 << 18, 1_875_000_000] {
            let layout = Layout::plan(PageCount(total_pages), None).unwrap();
            let mut all = metadata_steps(&layout);
            all.push(layout.data());
            all.sort_by_key(|pages| pages.start);
            assert!(all.windows(2).all(|pair| pair[0].end == pair[1].start));
            assert_eq!((all[0].start.0, all[all.len() - 1].end.0), (0, total_pages));
        }
    }
}
