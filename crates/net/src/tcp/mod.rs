//! `tcp://`: frames on a byte stream, and the client's end of such a connection.

mod link;
pub mod stream;

pub(crate) use link::dial;
