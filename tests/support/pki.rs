//! A temporary certificate authority for servers and clients on loopback.

use std::net::TcpStream;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned};

/// Builds a provider without the P-384 key exchange, which is slow in the API server of
/// Kubernetes 1.23 and earlier.
pub fn build_crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    provider.kx_groups.retain(|group| group.name() != rustls::NamedGroup::secp384r1);
    Arc::new(provider)
}

/// Builds a TLS client configuration that trusts only the CA in `ca_pem`.
pub fn build_client_config(ca_pem: &str) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(PemObject::from_pem_slice(ca_pem.as_bytes()).unwrap()).unwrap();
    let config = ClientConfig::builder_with_provider(build_crypto_provider())
        .with_safe_default_protocol_versions()
        .unwrap();
    Arc::new(config.with_root_certificates(roots).with_no_client_auth())
}

/// Completes a TLS client handshake on `stream`, trusting only the CA in `ca_pem`.
pub fn connect_tls(stream: TcpStream, ca_pem: &str) -> StreamOwned<ClientConnection, TcpStream> {
    let client =
        ClientConnection::new(build_client_config(ca_pem), "127.0.0.1".try_into().unwrap());
    let mut stream = StreamOwned::new(client.unwrap(), stream);
    stream.conn.complete_io(&mut stream.sock).unwrap();
    stream
}

/// Generates a P-256 key. With rcgen's default curve, P-384, each TLS handshake and token signature
/// takes several milliseconds of the API server's CPU time.
pub fn generate_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

pub struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

pub struct PemKeyPair {
    pub certificate: String,
    pub key: String,
}

impl PemKeyPair {
    pub fn to_server_config(&self) -> Arc<ServerConfig> {
        let chain = vec![PemObject::from_pem_slice(self.certificate.as_bytes()).unwrap()];
        let config = ServerConfig::builder_with_provider(build_crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, PemObject::from_pem_slice(self.key.as_bytes()).unwrap());
        Arc::new(config.unwrap())
    }
}

impl CertificateAuthority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "test authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, generate_key()).unwrap())
    }

    pub fn to_pem(&self) -> PemKeyPair {
        PemKeyPair { certificate: self.0.pem(), key: self.0.key().serialize_pem() }
    }

    pub fn issue_certificate(&self) -> PemKeyPair {
        self.issue_certificate_for(&["127.0.0.1", "localhost"])
    }

    pub fn issue_certificate_for(&self, hosts: &[&str]) -> PemKeyPair {
        let params =
            CertificateParams::new(Vec::from_iter(hosts.iter().map(|host| host.to_string())))
                .unwrap();
        let key = generate_key();
        PemKeyPair {
            certificate: params.signed_by(&key, &self.0).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }
}
