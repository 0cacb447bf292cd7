//! The bytes that are written, and what a page that comes back otherwise says about the drive.
//!
//! A page opens with its run, its address and its lap. The rest is random, and follows from those
//! three. So nothing compresses or repeats, and a page that has strayed tells where it belongs.

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::cause::Cause;
use nvmerail_proto::limits::PAGE;
use nvmerail_proto::text::{Size, count};

pub const HEAD: usize = 24;
/// A write that the power cuts short may end at any of these.
const SECTOR: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub run: u64,
    pub page: u64,
    pub lap: u64,
}

impl Stamp {
    fn onwards(self) -> impl Iterator<Item = Self> {
        (self.page..).map(move |page| Self { page, ..self })
    }

    /// Fills whole pages, from its own on.
    pub fn fill(self, bytes: &mut [u8]) {
        bytes.chunks_mut(PAGE).zip(self.onwards()).for_each(|(page, stamp)| stamp.fill_page(page));
    }

    fn fill_page(self, page: &mut [u8]) {
        let (head, body) = page.split_at_mut(HEAD);
        head.copy_from_slice([self.run, self.page, self.lap].map(u64::to_le_bytes).as_flattened());
        scramble(xxh3_64(head), body.as_chunks_mut().0.iter_mut());
    }

    /// Makes every sector of bytes that [`fill`](Self::fill) once made unlike any before. It is for
    /// writes that no one checks: making all of their bytes would hold a core to a few GB/s.
    pub fn refresh(self, bytes: &mut [u8]) {
        let seed = xxh3_64([self.run, self.page, self.lap].map(u64::to_le_bytes).as_flattened());
        scramble(seed, bytes.as_chunks_mut().0.iter_mut().step_by(SECTOR / 8));
    }

    fn page_bytes(self) -> [u8; PAGE] {
        let mut page = [0; PAGE];
        self.fill_page(&mut page);
        page
    }

    fn claimed_by(page: &[u8]) -> Self {
        let [run, page, lap] = std::array::from_fn(|word| u64::from_le_bytes(page.as_chunks().0[word]));
        Self { run, page, lap }
    }

    /// Whether each sector is of this lap or a later one.
    fn is_at_least_in(self, page: &[u8]) -> bool {
        let newest = Self::claimed_by(page).lap;
        let laps = [self.lap, self.lap + 1, newest.wrapping_sub(1), newest, newest.wrapping_add(1)];
        let candidates: Vec<_> = laps
            .iter()
            .filter(|&&lap| lap >= self.lap)
            .map(|&lap| Self { lap, ..self }.page_bytes())
            .collect();
        let is_known =
            |at: usize| candidates.iter().any(|whole| whole[at..at + SECTOR] == page[at..at + SECTOR]);
        (0..PAGE).step_by(SECTOR).all(is_known)
    }
}

/// Not a crate's generator, which could change between the two steps of a power-cut check.
fn scramble<'a>(mut state: u64, words: impl Iterator<Item = &'a mut [u8; 8]>) {
    for word in words {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let product = u128::from(state) * u128::from(state ^ 0xbf58_476d_1ce4_e5b9);
        *word = *(product ^ product >> 64).to_le_bytes().first_chunk().expect("half of it");
    }
}

/// What a drive's pages were found to hold.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Audit {
    pub pages: u64,
    /// All zeros or all ones.
    pub blank: u64,
    /// An earlier write to the same address.
    pub stale: u64,
    /// A write to another address.
    pub misplaced: u64,
    pub garbled: u64,
    /// The lowest wrong page, with what it holds.
    first: Option<(u64, String)>,
    /// What divides the distance of every misplaced page from its address.
    #[serde(skip)]
    period: u64,
}

impl Audit {
    pub fn inspect(&mut self, first: Stamp, bytes: &[u8], may_be_newer: bool) {
        for (page, expected) in bytes.chunks(PAGE).zip(first.onwards()) {
            self.pages += 1;
            if page != expected.page_bytes() && !(may_be_newer && expected.is_at_least_in(page)) {
                self.classify(expected, page);
            }
        }
    }

    fn classify(&mut self, expected: Stamp, page: &[u8]) {
        let found = Stamp::claimed_by(page);
        let is_first = self.first.as_ref().is_none_or(|(lowest, _)| expected.page < *lowest);
        let mut note =
            |holds: &dyn Fn() -> String| is_first.then(|| self.first = Some((expected.page, holds())));
        if [0, u8::MAX].contains(&page[0]) && page[1..] == page[..PAGE - 1] {
            note(&|| "is blank".to_owned());
            self.blank += 1;
        } else if page != found.page_bytes() {
            let differ = |(found, expected): (&u8, u8)| (found ^ expected).count_ones();
            note(&|| {
                format!(
                    "differs in {}",
                    count(page.iter().zip(expected.page_bytes()).map(differ).sum::<u32>(), "bit")
                )
            });
            self.garbled += 1;
        } else if found.page == expected.page {
            note(&|| "holds an earlier write".to_owned());
            self.stale += 1;
        } else {
            note(&|| format!("holds what was written to byte {}", found.page.saturating_mul(PAGE as u64)));
            self.misplaced += 1;
            self.period = gcd(self.period, found.page.abs_diff(expected.page));
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.pages += other.pages;
        self.blank += other.blank;
        self.stale += other.stale;
        self.misplaced += other.misplaced;
        self.garbled += other.garbled;
        self.first = self.first.take().into_iter().chain(other.first).min();
        self.period = gcd(self.period, other.period);
    }

    pub fn wrong(&self) -> u64 {
        self.blank + self.stale + self.misplaced + self.garbled
    }

    pub fn example(&self) -> Option<String> {
        let (page, holds) = self.first.as_ref()?;
        Some(format!(
            "{} of {} are wrong; the first, at byte {}, {holds}",
            self.wrong(),
            count(self.pages, "page"),
            page * PAGE as u64
        ))
    }

    /// The fault that explains the wrong pages on a drive of `pages`, if there are any.
    pub fn diagnose(&self, pages: u64) -> Option<(Cause, String)> {
        let (example, right) = (self.example()?, self.pages - self.wrong());
        // A drive that is smaller than it says wraps around, or forgets all that lies past its real end.
        let wraps = self.misplaced > 0 && right.abs_diff(self.period) <= self.period / 100;
        let ends_early = self.first.as_ref()?.0 == right && right > 0 && self.wrong() >= pages / 100;
        Some(if self.pages == pages && (wraps || ends_early) {
            let (real, claimed) = (Size(right * PAGE as u64), Size(pages * PAGE as u64));
            (Cause::FakeCapacity, format!("it keeps only {real} of the {claimed} that it claims: {example}"))
        } else if self.misplaced > 0 {
            (Cause::MisdirectedWrite, example)
        } else if self.garbled > 0 {
            (Cause::WrongData, example)
        } else {
            (Cause::LostWrite, example)
        })
    }
}

pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAMP: Stamp = Stamp { run: 7, page: 3, lap: 5 };

    #[test]
    fn no_word_repeats_and_every_byte_value_is_about_as_common_as_any_other() {
        let mut bytes = vec![0; 256 * PAGE];
        STAMP.fill(&mut bytes);
        let bodies = || bytes.chunks(PAGE).flat_map(|page| page[HEAD..].as_chunks::<8>().0);
        assert_eq!(bodies().collect::<std::collections::HashSet<_>>().len(), 256 * (PAGE - HEAD) / 8);
        let mut counts = [0; 256];
        bodies().flatten().for_each(|&byte| counts[usize::from(byte)] += 1);
        assert!(counts.iter().all(|count| (3750..4400).contains(count)), "{counts:?}");
    }

    #[test]
    fn refreshed_bytes_stay_random_and_no_sector_of_them_comes_twice() {
        let (mut bytes, mut sectors) = (vec![0; 32 * PAGE], std::collections::HashSet::new());
        STAMP.fill(&mut bytes);
        for lap in 0..100 {
            Stamp { lap, ..STAMP }.refresh(&mut bytes);
            assert!(bytes.chunks(SECTOR).all(|sector| sectors.insert(sector.to_vec())));
            assert!(bytes.iter().filter(|&&byte| byte == 0).count() < bytes.len() / 128);
        }
    }

    #[test]
    fn after_a_cut_a_page_may_be_torn_between_later_laps_but_may_hold_no_earlier_one() {
        let wrong = |[front, back]: [u64; 2]| {
            let (mut page, mut audit) = (Stamp { lap: front, ..STAMP }.page_bytes(), Audit::default());
            page[1024..].copy_from_slice(&Stamp { lap: back, ..STAMP }.page_bytes()[1024..]);
            audit.inspect(STAMP, &page, true);
            audit.wrong()
        };
        assert_eq!(
            [[5, 5], [5, 6], [6, 5], [9, 8], [4, 4], [5, 4], [4, 5]].map(wrong),
            [0, 0, 0, 0, 1, 1, 1]
        );
    }
}
