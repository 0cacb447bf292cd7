//! Making a client's connection over whichever transport an address names.

use std::io;
use std::net::SocketAddr;

use crate::ConnectionError;
use crate::connection::{Call, ClientHandshake, Dialed};
use crate::tcp;
use nvmerail_proto::config::{RdmaConfig, Scheme, Token};
use nvmerail_proto::wire::Hello;
use nvmerail_sys::host::random;

/// Makes one client's connections. Those on one NIC share their memory registrations.
pub struct Dialer {
    token: Option<Token>,
    #[cfg(feature = "rdma")]
    rdma: crate::rdma::RdmaDialer,
}

impl Dialer {
    pub fn new(token: Option<Token>, settings: RdmaConfig) -> Self {
        #[cfg(not(feature = "rdma"))]
        let _ = settings;
        Self {
            token,
            #[cfg(feature = "rdma")]
            rdma: crate::rdma::RdmaDialer::new(settings),
        }
    }

    pub fn dial(&self, call: &Call) -> Dialed {
        let Some(tokens) = self.token.as_ref().map(Token::renewed) else { return self.dial_with(None, call) };
        let mut outcomes = tokens.each().map(|token| self.dial_with(Some(&token), call));
        outcomes
            .find(|outcome| !matches!(outcome, Err(ConnectionError::TokenWrong)))
            .unwrap_or(Err(ConnectionError::TokenWrong))
    }

    fn dial_with(&self, token: Option<&Token>, call: &Call) -> Dialed {
        let mut sockets = call.address.resolve()?;
        sockets.retain(|socket| call.from.is_none_or(|from| from.is_ipv4() == socket.is_ipv4()));
        let unlike = "one address is IPv4 and the other IPv6; name the NIC by an address of the node's kind";
        let mut outcome = Err(io::Error::other(unlike).into());
        for socket in sockets {
            let handshake = ClientHandshake {
                hello: Hello::new(call.worker, random()),
                from: call.from.map(|address| SocketAddr::new(address, 0)),
                deadline: call.deadline,
                token,
            };
            outcome = match call.address.scheme() {
                Scheme::Tcp => tcp::dial(socket, &handshake),
                #[cfg(feature = "rdma")]
                Scheme::Rdma => self.rdma.dial(socket, &handshake),
                #[cfg(not(feature = "rdma"))]
                Scheme::Rdma => Err(ConnectionError::NotBuilt),
                _ => Err(ConnectionError::NotNative),
            };
            if !matches!(outcome, Err(ConnectionError::Io(_))) {
                break;
            }
        }
        outcome
    }
}
