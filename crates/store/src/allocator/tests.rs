use super::*;
use crate::SortKey;
use crate::draft::Draft;
use nvmerail_proto::limits::{PAGE, narrow};
use nvmerail_proto::wire::Version;

fn extent(start: u64, pages: u64) -> Extent {
    Extent { start: PageNo(start), pages: PageCount(pages) }
}

fn over(data: Range<u64>, used: Vec<Extent>) -> Option<Allocator> {
    Allocator::new(PageNo(data.start)..PageNo(data.end), used)
}

fn put(allocator: &mut Allocator, size: usize) -> Result<Extents, NoSpace> {
    allocator.allocate(Need::whole(size, 1))
}

#[test]
fn small_and_large_records_start_from_opposite_ends() {
    let mut allocator = over(10..1010, Vec::new()).unwrap();
    assert_eq!(put(&mut allocator, CHUNK).unwrap()[..], [extent(10, 257)]);
    assert_eq!(put(&mut allocator, 100).unwrap()[..], [extent(1009, 1)]);
    assert_eq!(put(&mut allocator, PAGE).unwrap()[..], [extent(1008, 1)]);
    assert_eq!(put(&mut allocator, BLOCK).unwrap()[..], [extent(992, 16)]);
    assert_eq!(put(&mut allocator, CHUNK + 1).unwrap()[..], [extent(267, 257), extent(991, 1)]);
}

#[test]
fn single_free_pages_serve_values_of_up_to_a_block_to_the_last_page_and_no_larger_ones() {
    for is_deallocating in [false, true] {
        let mut allocator = with_a_scattered_backlog(49, 1);
        allocator.set_deallocating(is_deallocating);
        assert_eq!(allocator.free_pages_for_large_values(), PageCount(0));
        assert_eq!(put(&mut allocator, BLOCK + 1), Err(NoSpace::Full));
        (0..3).for_each(|_| assert_eq!(put(&mut allocator, BLOCK).unwrap().len(), 16));
        assert!(put(&mut allocator, PAGE).is_ok() && allocator.free_pages() == PageCount(0));
    }
}

#[test]
fn a_fragmented_drive_takes_a_value_in_shorter_records() {
    let used = (1..4).map(|index| extent(index * 101 - 1, 1)).collect();
    let mut allocator = over(0..303, used).unwrap();
    let pages: Vec<_> = put(&mut allocator, CHUNK).unwrap().iter().map(|e| e.pages.0).collect();
    assert_eq!(pages, [100, 100, 59]);
}

#[test]
fn a_value_that_does_not_fit_takes_nothing() {
    let mut allocator = over(0..513, Vec::new()).unwrap();
    assert_eq!(put(&mut allocator, 2 * CHUNK), Err(NoSpace::Full));
    assert_eq!(allocator.free_pages().0, 513);
}

#[test]
fn freed_space_is_spared_while_there_is_other_and_never_given_out_during_its_deallocation() {
    let mut allocator = over(0..3 * 257, Vec::new()).unwrap();
    allocator.set_deallocating(true);
    let [first, second] = [(); 2].map(|()| put(&mut allocator, CHUNK).unwrap()[0]);
    [first, second].into_iter().for_each(|extent| allocator.free(extent));
    assert_eq!(allocator.begin_deallocation(PageCount(257)), Some(first));
    assert_eq!(put(&mut allocator, CHUNK).unwrap()[..], [extent(2 * 257, 257)]);
    assert_eq!(put(&mut allocator, CHUNK).unwrap()[..], [second]);
    assert_eq!((put(&mut allocator, 1), allocator.free_pages().0), (Err(NoSpace::Withheld), 257));
    allocator.end_deallocation(true);
    assert_eq!(put(&mut allocator, CHUNK).unwrap()[..], [first]);
    assert_eq!((put(&mut allocator, 1), allocator.deallocated_pages().0), (Err(NoSpace::Full), 257));
}

#[test]
fn neighbours_in_the_backlog_merge_and_a_long_range_leaves_in_parts() {
    let mut allocator = over(0..50, vec![extent(0, 50)]).unwrap();
    allocator.set_deallocating(true);
    [extent(20, 5), extent(10, 5), extent(15, 5), extent(40, 1)]
        .into_iter()
        .for_each(|it| allocator.free(it));
    assert_eq!(allocator.backlog_pages().0, 16);
    let swept: Vec<_> = std::iter::from_fn(|| allocator.sweep_backlog(PageCount(12))).collect();
    assert_eq!(swept, [extent(10, 12), extent(22, 3), extent(40, 1)]);
    assert_eq!(allocator.backlog_pages().0, 0);
}

#[test]
fn overlapping_or_stray_extents_are_refused() {
    for used in
        [vec![extent(10, 5), extent(14, 1)], vec![extent(9, 1)], vec![extent(19, 2)], vec![extent(30, 1)]]
    {
        assert!(over(10..20, used).is_none());
    }
}

#[test]
fn churn_never_hands_a_page_out_twice_and_loses_none() {
    for write_unit in [PageCount(1), UNIT] {
        [false, true].into_iter().for_each(|is_deallocating| churn(is_deallocating, write_unit));
    }
}

fn churn(is_deallocating: bool, write_unit: PageCount) {
    let mut random = fastrand::Rng::with_seed(7);
    let mut allocator = over(0..20_000, Vec::new()).unwrap();
    allocator.set_deallocating(is_deallocating);
    allocator.set_write_unit(write_unit);
    let mut taken = vec![false; 20_000];
    let mut mark = |extent: Extent, now: bool| {
        for page in &mut taken[narrow::<usize, _>(extent.start.0)..][..narrow(extent.pages.0)] {
            assert_ne!(std::mem::replace(page, now), now);
        }
    };
    let mut values = Vec::new();
    for turn in 0..20_000 {
        if turn % 16 == 0 {
            if let Some(range) = allocator.withheld {
                mark(range, false);
                allocator.end_deallocation(true);
            }
            allocator.begin_deallocation(PageCount(64)).into_iter().for_each(|range| mark(range, true));
        }
        let size = 1 + (random.usize(..3 * CHUNK) >> random.u32(..12));
        if let Ok(extents) = put(&mut allocator, size) {
            extents.iter().for_each(|&extent| mark(extent, true));
            let mut draft = Draft::new(SortKey::default(), b"k", Version(1), size, size > BLOCK);
            draft.note_chunk(&[0].into_iter().collect(), &[]);
            draft.extend(draft.need_for_all(), &extents);
            values.push(draft.finish(crate::Attributes::default()));
            continue;
        }
        for extent in values.swap_remove(random.usize(..values.len())).extents() {
            mark(extent, false);
            allocator.free(extent);
        }
    }
    values.iter().flat_map(|value| value.extents()).for_each(|extent| allocator.free(extent));
    if allocator.withheld.is_some() {
        allocator.end_deallocation(true);
    }
    allocator.set_deallocating(false);
    assert_eq!(Vec::from_iter(allocator.holes()), [PageNo(0)..PageNo(20_000)]);
}

/// A full drive, on which every other one of `2 * ranges` records has been freed.
fn with_a_scattered_backlog(ranges: u64, pages: u64) -> Allocator {
    let record = |index| extent(index * pages, pages);
    let mut allocator = over(0..2 * ranges * pages, (0..2 * ranges).map(record).collect()).unwrap();
    allocator.set_deallocating(true);
    (0..ranges).for_each(|index| allocator.free(record(2 * index)));
    allocator
}

#[test]
fn neither_one_value_nor_one_call_to_stop_works_through_a_scattered_backlog() {
    let mut allocator = with_a_scattered_backlog(10_000, 17);
    assert_eq!(put(&mut allocator, CHUNK).unwrap().len(), 16);
    let left = allocator.backlog_pages().0 / 17;
    assert!(left >= 10_000 - 16 * USUAL_RECLAIMS as u64, "{left}");
    allocator.set_deallocating(false);
    assert_eq!(allocator.backlog_pages().0 / 17, left - RANGES_DRAINED_AT_ONCE as u64);
}

#[test]
fn a_record_takes_the_one_range_of_the_backlog_that_fits_it() {
    let mut allocator = with_a_scattered_backlog(1000, 100);
    allocator.free(extent(1901 * 100, 100));
    assert_eq!(put(&mut allocator, CHUNK).unwrap()[..], [extent(1900 * 100, 257)]);
}

#[test]
fn no_value_is_refused_that_would_fit_once_the_backlog_has_gone() {
    let mut allocator = over(0..2000, vec![extent(0, 1), extent(2, 1998)]).unwrap();
    allocator.set_deallocating(true);
    // The only two free pages in a row are the hole and the range that is tried last.
    (2..1000).chain([0]).for_each(|index| allocator.free(extent(2 * index, 1)));
    let need = Need { has_headers: true, ..Need::whole(PAGE, 1) };
    assert_eq!(allocator.allocate(need).unwrap()[..], [extent(0, 2)]);
}

#[test]
fn small_values_that_outrun_the_deallocation_do_not_spread_over_the_drive() {
    const PAGES: u64 = 1 << 18;
    let mut random = fastrand::Rng::with_seed(7);
    let mut allocator = over(0..PAGES, Vec::new()).unwrap();
    allocator.set_deallocating(true);
    let mut records: Vec<_> = (0..1000).map(|_| put(&mut allocator, PAGE).unwrap()[0]).collect();
    for turn in 0..PAGES {
        let new = put(&mut allocator, random.usize(1..4 * PAGE)).unwrap()[0];
        // One in 256 stays for good.
        if turn % 256 != 0 {
            allocator.free(std::mem::replace(&mut records[random.usize(..1000)], new));
        }
    }
    let whole = std::iter::from_fn(|| put(&mut allocator, CHUNK).ok()).filter(|extents| extents.len() == 1);
    let share = whole.count() as u64 * 257 * 100 / PAGES;
    assert!(share >= 90, "only {share}% of the drive takes whole records");
}

/// 64 KiB, as on many drives of 30 TB and more.
const UNIT: PageCount = PageCount(16);

#[test]
fn a_large_record_takes_the_end_of_a_hole_that_touches_fewer_write_units() {
    let mut allocator = over(0..1010, vec![extent(0, 10), extent(48, 10)]).unwrap();
    allocator.set_write_unit(UNIT);
    assert_eq!(put(&mut allocator, 25 * PAGE).unwrap()[..], [extent(22, 26)]);
    assert_eq!(put(&mut allocator, 25 * PAGE).unwrap()[..], [extent(58, 26)], "it left its zone");
}

#[test]
fn a_value_of_whole_write_units_touches_as_many_wherever_it_lies() {
    for (pages, start) in [17, 33, 257].into_iter().flat_map(|pages| (0..16).map(move |start| (pages, start)))
    {
        assert_eq!(units_touched(extent(start, pages), UNIT), pages.div_ceil(UNIT.0));
    }
}

#[test]
fn a_write_unit_never_refuses_a_value_or_leaves_other_holes_or_touches_more_units() {
    let (mut random, mut gains) = (fastrand::Rng::with_seed(7), 0);
    for _ in 0..2000 {
        let mut used = vec![extent(0, 1)];
        for _ in 0..random.usize(1..8) {
            used.push(extent(used[used.len() - 1].end().0 + random.u64(..400), random.u64(1..40)));
        }
        let (end, size) = (used[used.len() - 1].end().0, random.usize(BLOCK + 1..=CHUNK));
        let [plain, aligned] = [PageCount(1), UNIT].map(|unit| {
            let mut allocator = over(0..end, used.clone()).unwrap();
            allocator.set_write_unit(unit);
            let units = |extents: Extents| extents.iter().map(|&it| units_touched(it, UNIT)).sum::<u64>();
            let touched = put(&mut allocator, size).map(units).ok();
            let mut holes: Vec<_> = allocator.holes().map(|hole| hole.end - hole.start).collect();
            holes.sort_unstable();
            (touched, holes)
        });
        assert_eq!((aligned.0.is_some(), aligned.1), (plain.0.is_some(), plain.1));
        assert!(aligned.0 <= plain.0);
        gains += usize::from(aligned.0 < plain.0);
    }
    assert!(gains > 0, "no record was placed better");
}
