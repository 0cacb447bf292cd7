//! What a client needs of the world around it, so that a simulator can stand in for that.

use std::time::{Duration, Instant};

use crate::config::Address;
use crate::transport::{Dialer, Link, LinkError};
use crate::wire::Welcome;

pub type Dialed = Result<(Box<dyn Link>, Welcome), LinkError>;

pub trait Network: Send {
    fn dial(&mut self, address: &Address, worker: Option<u16>, deadline: Instant) -> Dialed;
    fn now(&self) -> Instant;
    fn pause(&self, time: Duration);
}

impl Network for Dialer {
    fn dial(&mut self, address: &Address, worker: Option<u16>, deadline: Instant) -> Dialed {
        Self::dial(self, address, worker, deadline)
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn pause(&self, time: Duration) {
        std::thread::sleep(time);
    }
}
