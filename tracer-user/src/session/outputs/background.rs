//! A thread that alone waits for an output, and the queue of messages in front of it.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

/// The stack is small, because one that exists when memory is locked becomes resident whole.
const STACK_BYTES: usize = 256 << 10;

/// The sender and the thread each hold a clone of this. The thread takes messages `M`, and ends with
/// a result `R`. The lock is never held across I/O, so a sender never waits.
pub struct Background<M, R = ()> {
    shared: Arc<Shared<M, R>>,
}

struct Shared<M, R> {
    state: Mutex<State<M, R>>,
    changed: Condvar,
}

struct State<M, R> {
    queue: VecDeque<M>,
    is_closed: bool,
    result: Option<R>,
}

impl<M, R> Clone for Background<M, R> {
    fn clone(&self) -> Self {
        Self {
            shared: self.shared.clone(),
        }
    }
}

impl<M: Send + 'static, R: Send + 'static> Background<M, R> {
    pub fn spawn(name: &str, work: impl FnOnce(&Self) -> R + Send + 'static) -> io::Result<Self> {
        let state = Mutex::new(State {
            queue: VecDeque::new(),
            is_closed: false,
            result: None,
        });
        let shared = Arc::new(Shared {
            state,
            changed: Condvar::new(),
        });
        let sender = Self { shared };
        let receiver = sender.clone();
        let thread = thread::Builder::new()
            .name(name.into())
            .stack_size(STACK_BYTES);
        thread.spawn(move || {
            let result = work(&receiver);
            receiver.change(|state| state.result = Some(result));
        })?;
        Ok(sender)
    }

    fn lock(&self) -> MutexGuard<'_, State<M, R>> {
        self.shared
            .state
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State<M, R>) -> T) -> T {
        let result = change(&mut self.lock());
        self.shared.changed.notify_all();
        result
    }

    fn wait(
        &self,
        patience: Duration,
        is_ready: impl Fn(&State<M, R>) -> bool,
    ) -> MutexGuard<'_, State<M, R>> {
        let changed = &self.shared.changed;
        let waited = changed.wait_timeout_while(self.lock(), patience, |state| !is_ready(state));
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state
    }

    /// Lets `enqueue` add to the queue. The sender bounds the queue, as it knows what may be dropped.
    pub fn send<T>(&self, enqueue: impl FnOnce(&mut VecDeque<M>) -> T) -> T {
        self.change(|state| enqueue(&mut state.queue))
    }

    /// Sends a message in place of all that wait, for an output that needs only the latest.
    pub fn replace(&self, message: M) {
        self.send(|queue| *queue = [message].into());
    }

    /// Waits until the first message is wanted, and returns it. `Disconnected` means that the queue is
    /// closed, and that its first message is not wanted or there is none.
    pub fn receive_if(
        &self,
        patience: Duration,
        is_wanted: impl Fn(&M) -> bool,
    ) -> Result<M, RecvTimeoutError> {
        let has_wanted = |state: &State<M, R>| state.queue.front().is_some_and(&is_wanted);
        let mut state = self.wait(patience, |state| state.is_closed || has_wanted(state));
        match state.queue.pop_front_if(|message| is_wanted(message)) {
            Some(message) => Ok(message),
            None if state.is_closed => Err(RecvTimeoutError::Disconnected),
            None => Err(RecvTimeoutError::Timeout),
        }
    }

    pub fn receive(&self, patience: Duration) -> Result<M, RecvTimeoutError> {
        self.receive_if(patience, |_| true)
    }

    /// Returns each message as it comes, until the queue is closed and empty.
    pub fn messages(&self) -> impl Iterator<Item = M> {
        std::iter::from_fn(|| self.receive(Duration::MAX).ok())
    }

    /// Closes the queue, and returns the thread's result if the thread ends in time.
    pub fn finish(&self, patience: Duration) -> Option<R> {
        self.change(|state| state.is_closed = true);
        let mut state = self.wait(patience, |state| state.result.is_some());
        state.result.take()
    }
}
