//! Places and lengths on a drive, in 4 KiB pages.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Div, Sub, SubAssign};

use nvmerail_proto::limits::{PAGE, narrow};

/// An offset from the start of a drive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageNo(pub u64);

impl PageNo {
    pub fn byte_offset(self) -> u64 {
        PageCount(self.0).bytes()
    }
}

/// A length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageCount(pub u64);

impl From<u64> for PageCount {
    fn from(pages: u64) -> Self {
        Self(pages)
    }
}

impl From<PageCount> for u64 {
    fn from(PageCount(pages): PageCount) -> Self {
        pages
    }
}

impl PageCount {
    /// The fewest pages that hold `bytes`.
    pub const fn holding(bytes: usize) -> Self {
        Self(bytes.div_ceil(PAGE) as u64)
    }

    /// The whole pages in `bytes`.
    pub fn within(bytes: u64) -> Self {
        Self(bytes / PAGE as u64)
    }

    pub fn bytes(self) -> u64 {
        self.0 * PAGE as u64
    }

    /// The length of a buffer for these pages.
    #[inline]
    pub fn buffer_len(self) -> usize {
        narrow(self.bytes())
    }
}

macro_rules! operator {
    ($trait:ident::$method:ident($left:ty, $right:ty) -> $output:ident) => {
        impl $trait<$right> for $left {
            type Output = $output;

            #[inline]
            fn $method(self, right: $right) -> $output {
                $output(self.0.$method(right.0))
            }
        }
    };
}

operator!(Add::add(PageNo, PageCount) -> PageNo);
operator!(Sub::sub(PageNo, PageCount) -> PageNo);
operator!(Sub::sub(PageNo, PageNo) -> PageCount);
operator!(Add::add(PageCount, PageCount) -> PageCount);
operator!(Sub::sub(PageCount, PageCount) -> PageCount);

impl Div<u64> for PageCount {
    type Output = Self;

    fn div(self, parts: u64) -> Self {
        Self(self.0 / parts)
    }
}

impl AddAssign for PageCount {
    fn add_assign(&mut self, more: Self) {
        self.0 += more.0;
    }
}

impl SubAssign for PageCount {
    fn sub_assign(&mut self, less: Self) {
        self.0 -= less.0;
    }
}

impl Sum for PageCount {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self(0), Add::add)
    }
}
