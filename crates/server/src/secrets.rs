//! The tokens, or the Redis passwords, that a node takes. They can change while it serves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use nvmerail_proto::config::Token;

/// A connection keeps the one that it has proved, and looks at it for each request.
pub struct Secret {
    /// `None` where anyone is let in.
    pub token: Option<Token>,
    pub is_read_only: bool,
    is_withdrawn: AtomicBool,
}

impl Secret {
    fn new(token: Option<Token>, is_read_only: bool) -> Self {
        Self { token, is_read_only, is_withdrawn: AtomicBool::new(false) }
    }

    fn is_same_as(&self, other: &Self) -> bool {
        self.token.as_ref().map(Token::secret) == other.token.as_ref().map(Token::secret)
            && self.is_read_only == other.is_read_only
    }

    #[inline]
    pub fn is_withdrawn(&self) -> bool {
        self.is_withdrawn.load(Ordering::Relaxed)
    }
}

/// Its clones share one list. The default lets anyone in.
#[derive(Clone)]
pub struct Secrets(Arc<Mutex<Vec<Arc<Secret>>>>);

impl Default for Secrets {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(vec![Arc::new(Secret::new(None, false))])))
    }
}

impl Secrets {
    /// Withdraws all others.
    pub fn replace(&self, full: &Token, read_only: Option<&Token>) {
        let read_only =
            read_only.into_iter().flat_map(Token::each).map(|token| Secret::new(Some(token), true));
        let wanted = full.each().map(|token| Secret::new(Some(token), false)).chain(read_only);
        let mut all = self.0.lock();
        let mut old = std::mem::take(&mut *all);
        for secret in wanted {
            if !all.iter().any(|taken| taken.is_same_as(&secret)) {
                let known = old.iter().position(|known| known.is_same_as(&secret));
                all.push(known.map_or_else(|| Arc::new(secret), |place| old.remove(place)));
            }
        }
        old.iter().for_each(|secret| secret.is_withdrawn.store(true, Ordering::Relaxed));
    }

    /// 0 where anyone is let in.
    pub fn count(&self) -> usize {
        self.0.lock().iter().filter(|secret| secret.token.is_some()).count()
    }

    pub(crate) fn find(&self, is_it: impl Fn(Option<&Token>) -> bool) -> Option<Arc<Secret>> {
        let all = self.0.lock().clone();
        all.into_iter().find(|secret| is_it(secret.token.as_ref()))
    }
}
