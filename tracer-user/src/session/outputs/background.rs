//! A thread that alone waits for an output, and the queue of messages in front of it.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

/// Memory is locked, so a stack that exists by then is resident whole.
const STACK_BYTES: usize = 256 << 10;

/// Both ends hold one of these. The lock is never held across I/O, so a sender never waits.
pub struct Background<M, R = ()>(Arc<(Mutex<State<M, R>>, Condvar)>);

struct State<M, R> {
    queue: VecDeque<M>,
    is_closed: bool,
    result: Option<R>,
}

impl<M, R> Clone for Background<M, R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Send + 'static, R: Send + 'static> Background<M, R> {
    pub fn spawn(name: &str, work: impl FnOnce(&Self) -> R + Send + 'static) -> io::Result<Self> {
        let state = State {
            queue: VecDeque::new(),
            is_closed: false,
            result: None,
        };
        let this = Self(Arc::new((Mutex::new(state), Condvar::new())));
        let own = this.clone();
        thread::Builder::new()
            .name(name.into())
            .stack_size(STACK_BYTES)
            .spawn(move || {
                let result = work(&own);
                own.change(|state| state.result = Some(result));
            })?;
        Ok(this)
    }

    fn lock(&self) -> MutexGuard<'_, State<M, R>> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State<M, R>) -> T) -> T {
        let result = change(&mut self.lock());
        self.0.1.notify_all();
        result
    }

    fn wait(
        &self,
        patience: Duration,
        is_ready: impl Fn(&State<M, R>) -> bool,
    ) -> MutexGuard<'_, State<M, R>> {
        let waited = (self.0.1).wait_timeout_while(self.lock(), patience, |state| !is_ready(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// The sender bounds the queue, as it knows what may be dropped.
    pub fn send<T>(&self, enqueue: impl FnOnce(&mut VecDeque<M>) -> T) -> T {
        self.change(|state| enqueue(&mut state.queue))
    }

    /// For an output that needs only the latest.
    pub fn replace(&self, message: M) {
        self.send(|queue| *queue = [message].into());
    }

    /// The first message, once it is wanted. Disconnected means closed, with none that is.
    pub fn receive_if(
        &self,
        patience: Duration,
        is_wanted: impl Fn(&M) -> bool,
    ) -> Result<M, RecvTimeoutError> {
        let has_one = |state: &State<M, R>| state.queue.front().is_some_and(&is_wanted);
        let mut state = self.wait(patience, |state| state.is_closed || has_one(state));
        let message = state.queue.pop_front_if(|message| is_wanted(message));
        message.ok_or(match state.is_closed {
            true => RecvTimeoutError::Disconnected,
            false => RecvTimeoutError::Timeout,
        })
    }

    pub fn receive(&self, patience: Duration) -> Result<M, RecvTimeoutError> {
        self.receive_if(patience, |_| true)
    }

    /// All messages, until the queue is closed and empty.
    pub fn messages(&self) -> impl Iterator<Item = M> {
        std::iter::from_fn(|| self.receive(Duration::MAX).ok())
    }

    /// Closes the queue, and gives what the thread returns if it does in time.
    pub fn finish(&self, patience: Duration) -> Option<R> {
        self.change(|state| state.is_closed = true);
        let mut state = self.wait(patience, |state| state.result.is_some());
        state.result.take()
    }
}
