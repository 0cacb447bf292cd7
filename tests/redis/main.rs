//! The tests that need Redis itself, its tools and Python clients. `scripts/test host` installs them.

mod clients;
mod differential;
