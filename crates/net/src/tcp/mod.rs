//! `tcp://`: frames on a byte stream, and the client's end of such a connection.

mod connection;
pub mod stream;

pub(crate) use connection::dial;
