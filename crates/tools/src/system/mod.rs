//! What only the tools need of the machine: rebinding drivers, and the kernel's counters.

pub mod binding;
pub mod events;
pub mod machine;
pub mod throttle;
pub mod usage;
