//! Records the oldest request of a queue that stands still.

use qptrace_target::KernelAddress;
use qptrace_trace::Record;

use crate::rdma::ib_core;
use crate::sampler::Pass;
use crate::sampler::queue::OpenQueue;

/// Looking up a function's name is slow, so a pass looks up no more than this many.
const NAMES_PER_PASS: usize = 16;

/// Lives for one pass, since another module may be loaded at the same addresses before the next.
pub struct OldestRequests<'a> {
    pass: &'a Pass<'a>,
    /// Thousands of queues may stop at once, and they share a few completion functions.
    function_names: Vec<(KernelAddress, Option<String>)>,
}

impl<'a> OldestRequests<'a> {
    pub fn new(pass: &'a Pass) -> Self {
        Self {
            pass,
            function_names: Vec::new(),
        }
    }

    pub fn record(&mut self, queue: &mut OpenQueue) -> Option<Record> {
        let (mut request, handle) = queue.reader.oldest_request(self.pass.memory)?;
        request.completion_function =
            handle.and_then(|handle| self.completion_function(queue, handle));
        Some(Record::Request {
            t: self.pass.t,
            id: queue.id,
            request: Box::new(request),
        })
    }

    /// Most kernel consumers post a request with an `ib_cqe` as its `handle`, which is one pointer
    /// to a function. Some post a plain number.
    fn completion_function(&mut self, queue: &OpenQueue, handle: KernelAddress) -> Option<String> {
        let memory = self.pass.memory;
        let qp = queue.source.qp()?;
        if queue.info.user || !self.pass.core()?.calls_back(memory, qp.send_cq) {
            return None;
        }
        let address = memory.pointer(handle).ok()?;
        if let Some((_, name)) = self
            .function_names
            .iter()
            .find(|(known, _)| *known == address)
        {
            return name.clone();
        }
        if self.function_names.len() >= NAMES_PER_PASS {
            return None;
        }
        let tables = self.pass.consumers?.tables?;
        let mut modules = queue
            .info
            .owner
            .as_deref()
            .into_iter()
            .chain([ib_core::MODULE]);
        let name = modules.find_map(|module| tables.name_at(memory, module, address));
        self.function_names.push((address, name.clone()));
        name
    }
}
