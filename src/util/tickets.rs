//! Random codes that each give a value once, and only for a short time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

/// For each holder. A further one takes the place of their oldest.
const MAX_TICKETS: usize = 32;

pub struct Tickets<T> {
    lifetime: Duration,
    issued: Mutex<VecDeque<Ticket<T>>>,
}

struct Ticket<T> {
    holder: String,
    /// Hashes are compared, so the time that this takes tells nothing of a code.
    hash: [u8; 32],
    at: Instant,
    value: T,
}

impl<T> Tickets<T> {
    pub fn new(lifetime: Duration) -> Self {
        Self { lifetime, issued: Mutex::default() }
    }

    /// The code starts with `prefix`.
    pub fn issue(&self, holder: &str, prefix: &str, value: T) -> String {
        let code = format!("{prefix}{}", hex::encode(rand::random::<[u8; 20]>()));
        let mut issued = self.issued.lock();
        issued.retain(|ticket| ticket.at.elapsed() < self.lifetime);
        let theirs: Vec<_> = (0..issued.len()).filter(|&it| issued[it].holder == holder).collect();
        if theirs.len() >= MAX_TICKETS {
            issued.remove(theirs[0]);
        }
        let (holder, hash) = (holder.into(), Sha256::digest(&code).into());
        issued.push_back(Ticket { holder, hash, at: Instant::now(), value });
        code
    }

    pub fn redeem(&self, code: &str) -> Option<T> {
        let (hash, mut issued) = (<[u8; 32]>::from(Sha256::digest(code)), self.issued.lock());
        let at = issued.iter().position(|ticket| ticket.hash == hash)?;
        issued.remove(at).filter(|it| it.at.elapsed() < self.lifetime).map(|it| it.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_works_once_and_in_time_and_nobody_crowds_out_anothers() {
        let tickets = Tickets::new(Duration::from_secs(1000));
        let other = tickets.issue("other", "host.", 99);
        let codes: Vec<_> = (0..=MAX_TICKETS).map(|it| tickets.issue("one", "", it)).collect();
        let redeemed = [&other, &other, &codes[0], &codes[1]].map(|code| tickets.redeem(code));
        assert_eq!(redeemed, [Some(99), None, None, Some(1)]);
        let expired = Tickets::new(Duration::ZERO);
        assert_eq!(expired.redeem(&expired.issue("one", "", ())), None);
    }
}
