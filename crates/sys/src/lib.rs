//! DMA memory, and what Linux reports about the machine.

pub mod host;
pub mod memory;
