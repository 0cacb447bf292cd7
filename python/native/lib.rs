//! The native part of the Python package. `src/nvmerail/_native.pyi` describes it, and the Python modules beside
//! that are the public interface.
//!
//! Invariant: a lock that threads share is taken only with the GIL, so a child of `fork` never finds it held.

mod errors;
mod files;
mod memory;
mod pipeline;
mod request;
mod session;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        errors::Cancellation,
        files::{File, Writer},
        pipeline::Pipeline,
        session::Session,
    };

    #[pymodule_export]
    const MAX_PLAIN_FILE: usize = nvmerail_client::MAX_PLAIN_FILE;
    #[pymodule_export]
    const MAX_VALUE: usize = nvmerail_client::MAX_VALUE;
}
