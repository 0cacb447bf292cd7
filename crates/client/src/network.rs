//! What a client needs of the world around it, so that a simulator can stand in for that.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

pub use nvmerail_net::Dialed;
use nvmerail_net::{Call, Dialer};

pub trait Network: Send + Sync {
    fn dial(&self, call: &Call) -> Dialed;
    fn now(&self) -> Instant;
    /// Runs slow work without holding up the caller, if it can.
    fn run_aside(&self, work: Box<dyn FnOnce() + Send>);
}

impl Network for Dialer {
    fn dial(&self, call: &Call) -> Dialed {
        Self::dial(self, call)
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn run_aside(&self, work: Box<dyn FnOnce() + Send>) {
        let shared = Arc::new(Mutex::new(Some(work)));
        let run = move || shared.lock().take().into_iter().for_each(|work| work());
        if let Err(error) = std::thread::Builder::new().name("nvmerail-dial".to_owned()).spawn(run.clone()) {
            tracing::warn!("the client pauses to connect, since no thread would start ({error})");
            run();
        }
    }
}
