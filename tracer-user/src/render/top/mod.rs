//! The live view. It has a thread of its own, so a terminal that blocks holds up no sampling.

mod look;
mod pages;
mod ports;
mod screen;
mod snapshot;
mod state;
mod table;
#[cfg(test)]
mod tests;
mod trend;

use std::io;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use self::look::Look;
use self::screen::Screen;
pub use self::snapshot::Snapshot;
use self::state::State;

/// How long a snapshot may wait while no key is pressed.
const POLL: Duration = Duration::from_millis(100);

/// Runs until the user quits, or there are no more snapshots. `snapshots` waits as long as it is told.
pub fn show(snapshots: impl Fn(Duration) -> Result<Snapshot, RecvTimeoutError>) -> io::Result<()> {
    let Ok(first) = snapshots(Duration::MAX) else {
        return Ok(());
    };
    let shown = ratatui::try_init().and_then(|mut terminal| {
        let shown = follow(&mut terminal, State::new(first), snapshots);
        let _ = terminal.show_cursor();
        // Its destructor would print, and so panic, on a terminal that has hung up.
        std::mem::forget(terminal);
        shown
    });
    shown.and(ratatui::try_restore())
}

fn follow(
    terminal: &mut DefaultTerminal,
    mut state: State,
    snapshots: impl Fn(Duration) -> Result<Snapshot, RecvTimeoutError>,
) -> io::Result<()> {
    let (mut screen, mut is_stale) = (Screen::new(Look::of_environment()), true);
    loop {
        if std::mem::take(&mut is_stale) {
            terminal.draw(|frame| screen.draw(frame, &mut state))?;
        }
        if event::poll(POLL)? {
            is_stale = true;
            match event::read()? {
                // The kernel writes over a console just when things go wrong.
                Event::Key(key)
                    if (key.code, key.modifiers) == (KeyCode::Char('l'), KeyModifiers::CONTROL) =>
                {
                    terminal.resize(terminal.size()?.into())?;
                }
                Event::Key(key) if state.press(key).is_break() => return Ok(()),
                _ => {}
            }
        }
        match snapshots(Duration::ZERO) {
            Ok(snapshot) => {
                state.take(snapshot);
                is_stale = true;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}
