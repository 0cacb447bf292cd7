//! SPDK's and DPDK's messages join the node's log, and so get its format and its limit on floods.

use std::ffi::c_char;

pub type Sink = unsafe extern "C" fn(is_error: bool, text: *const c_char, len: usize);

/// SPDK v26.05 warns of its own call to a deprecated function. No user can act on that.
const OWN_DEPRECATION: &str = "nvme_cpl_without_opc:";

/// # Safety
/// `text` must point to `len` bytes.
pub unsafe extern "C" fn forward(is_error: bool, text: *const c_char, len: usize) {
    // SAFETY: the caller promises those bytes, and they are not used after this call.
    let text = String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(text.cast(), len) });
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        if is_error {
            tracing::error!(source = "spdk", "{line}");
        } else if line.contains(OWN_DEPRECATION) {
            tracing::debug!(source = "spdk", "{line}");
        } else {
            tracing::warn!(source = "spdk", "{line}");
        }
    }
}
