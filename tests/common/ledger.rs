//! A write load that remembers what each key may hold, whatever happens to the node.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use nvmerail::client::{Buffer, Client, Error, ErrorKind, Operation};

use crate::fixture::{MIB, random_bytes};

const DEPTH: usize = 16;

/// A value is named by the seed of its bytes; `None` is no value.
type State = Option<u64>;

pub struct Ledger {
    /// For each key, its last acknowledged state and every write in doubt since.
    possible: Vec<Vec<State>>,
    in_flight: Vec<Option<State>>,
    random: fastrand::Rng,
    largest: usize,
    buffers: Vec<Buffer>,
    log: Option<File>,
}

pub fn key_name(key: usize) -> String {
    format!("ledger/{key}")
}

impl Ledger {
    pub fn new(keys: usize, largest: usize) -> Self {
        assert!(keys > DEPTH && largest <= 4 * MIB);
        let (possible, in_flight) = (vec![vec![None]; keys], vec![None; keys]);
        let random = fastrand::Rng::with_seed(1);
        Self { possible, in_flight, random, largest, buffers: Vec::new(), log: None }
    }

    /// Also writes what it learns to a new file, at once, for a load that dies with the node.
    pub fn logging_to(self, path: &Path) -> Self {
        Self { log: Some(File::create_new(path).unwrap()), ..self }
    }

    /// Takes over from a ledger of the same shape that was [logging](Self::logging_to) there.
    pub fn resumed_from(mut self, path: &Path) -> Self {
        let text = std::fs::read_to_string(path).unwrap();
        for line in text.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            let (key, states): (usize, _) = serde_json::from_str(line).unwrap();
            self.possible[key] = states;
        }
        self
    }

    /// A write counts as possible from before it is sent.
    fn log(&mut self, key: usize) {
        if let Some(file) = &mut self.log {
            let states: Vec<_> = self.possible[key].iter().chain(&self.in_flight[key]).collect();
            file.write_all(format!("{}\n", serde_json::json!([key, states])).as_bytes()).unwrap();
        }
    }

    fn value(&self, seed: u64) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(seed);
        random_bytes(seed, random.usize(..=self.largest) >> random.u32(..12))
    }

    fn submit(&mut self, client: &mut Client) {
        let mut keys = std::iter::repeat_with(|| self.random.usize(..self.in_flight.len()));
        let key = keys.find(|&key| self.in_flight[key].is_none()).unwrap();
        let (name, state) = (key_name(key), (self.random.u8(..4) > 0).then(|| self.random.u64(..)));
        let operation = state.map_or(Operation::delete(name.as_bytes()), |seed| {
            let (value, mut buffer) = (self.value(seed), self.buffers.pop().unwrap());
            buffer[..value.len()].copy_from_slice(&value);
            Operation::put(name.as_bytes(), buffer, value.len())
        });
        self.in_flight[key] = Some(state);
        self.log(key);
        client.submit(operation.tag(key as u64));
    }

    /// Keeps writes in flight until `goes_on` says no. It is told how each one ended.
    pub fn write(&mut self, client: &mut Client, mut goes_on: impl FnMut(Option<&Error>) -> bool) {
        self.buffers = client.buffers(DEPTH, self.largest).unwrap();
        (0..DEPTH).for_each(|_| self.submit(client));
        let mut is_running = true;
        while let Some(done) = client.wait() {
            self.buffers.extend(done.buffer);
            let key = usize::try_from(done.tag).unwrap();
            let state = self.in_flight[key].take().unwrap();
            let error = done.result.err().filter(|error| error.kind() != ErrorKind::NotFound);
            match error.as_ref().map(Error::kind) {
                None => self.possible[key] = vec![state],
                Some(ErrorKind::OutcomeUnknown) => self.possible[key].push(state),
                Some(_) => {}
            }
            self.log(key);
            is_running = is_running && goes_on(error.as_ref());
            if is_running {
                self.submit(client);
            }
        }
    }

    /// Expects no value from now on of each key whose drive has failed. Returns how many had one.
    pub fn write_off_unavailable(&mut self, client: &mut Client) -> usize {
        let mut had_one = 0;
        for (key, states) in self.possible.iter_mut().enumerate() {
            if let Err(error) = client.stat(key_name(key)) {
                assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
                had_one += usize::from(!std::mem::replace(states, vec![None]).contains(&None));
            }
        }
        had_one
    }

    /// Reads every key, which settles the doubts. Returns how many there were.
    pub fn verify(&mut self, client: &mut Client) -> usize {
        let doubts = self.possible.iter().filter(|states| states.len() > 1).count();
        for key in 0..self.possible.len() {
            let found = client.get(key_name(key)).unwrap().map(|value| value.bytes);
            let matching =
                self.possible[key].iter().find(|state| state.map(|seed| self.value(seed)) == found);
            self.possible[key] = vec![*matching.unwrap_or_else(|| panic!("key {key} lost a write"))];
        }
        doubts
    }
}
