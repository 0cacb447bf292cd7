//! The tests that need Redis itself, its tools and Python clients. `scripts/test host` installs them.

#[path = "../common"]
#[allow(dead_code, reason = "the other test programs use the rest")]
mod common {
    pub mod cluster;
    pub mod fixture;
    pub mod program;
    pub mod raw;
    pub mod resp;
}

mod clients;
mod differential;
