//! What the explanation calls each input and each host.

use crate::events::Boot;

pub struct Names<'a> {
    inputs: &'a [String],
    /// Some line of some input names its host.
    pub log_names_hosts: bool,
}

impl<'a> Names<'a> {
    pub fn new(inputs: &'a [String], boots: &[Boot]) -> Self {
        Self {
            inputs,
            log_names_hosts: boots.iter().any(|boot| boot.host.is_some()),
        }
    }

    /// The name of an input. A single input needs none.
    pub fn file(&self, input: usize) -> Option<String> {
        if self.inputs.len() < 2 {
            return None;
        }
        self.inputs.get(input).cloned()
    }

    /// A node's own log often lacks the node's name. Then the path of its file stands in.
    pub fn host(&self, boot: &Boot) -> Option<String> {
        if self.log_names_hosts {
            return boot.host.clone();
        }
        let path = self.file(boot.input?)?;
        // The slash tells a path from a host's name.
        if path.contains('/') {
            Some(path)
        } else {
            Some(format!("./{path}"))
        }
    }
}
