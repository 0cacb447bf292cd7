//! Memory that drives and NICs reach by DMA.
//!
//! A [`Region`] is a mapping. It is cut into move-only ranges: [`Buf`]s from a worker's [`Arena`],
//! or a client's [`Buffer`]s. Ranges never overlap, and each keeps its region mapped. Whoever lends
//! a range to hardware holds it until the hardware is done, or else leaks it.
#![allow(unsafe_code)]

mod arena;
mod buffer;
mod buffer_list;
mod mapping;
mod quota;
mod region;
mod slabs;

pub use arena::{Account, Arena, Buf, LentSlice, Loan, Slice};
pub use buffer::Buffer;
pub use buffer_list::BufferList;
pub use mapping::trim_heap;
pub use mapping::{HUGE_1G, HUGE_2M};
pub use quota::{Charge, Quota, Use};
pub use region::{MemoryError, Region};

/// Starts to load the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch changes nothing and cannot fault, and every x86-64 CPU has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    // SAFETY: the same holds for every 64-bit Arm CPU.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}
