//! What the values of an index take.

use crate::entry::encoded_len;
use crate::index::memory_of;
use crate::{Layout, Value};
use nvmerail_device::PageCount;
use nvmerail_proto::stats::Counter;

/// Pinned values may take one part in this many of each thing that a cache evicts for.
const PINNED_PART: u64 = 4;

macro_rules! usage {
    ($($(#[$doc:meta])* $name:ident: $unit:ty,)+) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Usage {
            $($(#[$doc])* pub $name: $unit,)+
        }

        impl Usage {
            pub fn replacing(self, old: Self, new: Self) -> Self {
                Self { $($name: self.$name - old.$name + new.$name,)+ }
            }
        }

        /// A [`Usage`] that one thread writes and any thread reads.
        #[derive(Default)]
        pub struct SharedUsage {
            $($name: Counter,)+
        }

        impl SharedUsage {
            #[inline]
            pub fn get(&self) -> Usage {
                Usage { $($name: self.$name.get().into(),)+ }
            }

            pub fn set(&self, usage: Usage) {
                $(self.$name.set(usage.$name.into());)+
            }
        }
    };
}

usage! {
    keys: u64,
    records: u64,
    /// In a checkpoint.
    bytes: u64,
    /// Of the data area.
    pages: PageCount,
    memory: u64,
    expiring_keys: u64,
    /// The sum of their times, in seconds.
    expiry_sum: u64,
    pinned_keys: u64,
    pinned_bytes: u64,
    pinned_pages: PageCount,
    pinned_memory: u64,
}

impl Usage {
    pub fn of(value: Option<&Value>) -> Self {
        let Some(value) = value else { return Self::default() };
        let (bytes, pages, memory) = (encoded_len(value) as u64, value.pages(), memory_of(value));
        let pins = u64::from(value.is_pinned());
        Self {
            keys: 1,
            records: value.extents().len() as u64,
            bytes,
            pages,
            memory,
            expiring_keys: value.expires_at().is_some().into(),
            // Capped at the year 2106, so that the sum cannot overflow.
            expiry_sum: value.expires_at().map_or(0, |time| (time / 1000).min(u32::MAX.into())),
            pinned_keys: pins,
            pinned_bytes: pins * bytes,
            pinned_pages: PageCount(pins * pages.0),
            pinned_memory: pins * memory,
        }
    }

    /// How many more keys fit, if they are as long as these are on average.
    pub fn free_keys(&self, layout: &Layout) -> u64 {
        let by_bytes = layout
            .checkpoint_capacity()
            .saturating_sub(self.bytes)
            .checked_div(self.bytes.div_ceil(self.keys.max(1)));
        layout.max_keys.saturating_sub(self.keys).min(by_bytes.unwrap_or(u64::MAX))
    }

    pub fn fits(&self, layout: &Layout) -> bool {
        self.keys <= layout.max_keys && self.bytes <= layout.checkpoint_capacity()
    }

    /// What the pinned values have outgrown their share of since `before`, if the keys may take `memory` of RAM.
    pub fn pinned_excess(&self, before: &Self, layout: &Layout, memory: u64) -> Option<&'static str> {
        [
            ("space", self.pinned_pages.0, before.pinned_pages.0, layout.data_pages().0),
            ("room for keys", self.pinned_keys, before.pinned_keys, layout.max_keys),
            ("room for keys", self.pinned_bytes, before.pinned_bytes, layout.checkpoint_capacity()),
            ("memory for keys", self.pinned_memory, before.pinned_memory, memory),
        ]
        .into_iter()
        .find_map(|(what, now, before, all)| (now > before.max(all / PINNED_PART)).then_some(what))
    }
}
