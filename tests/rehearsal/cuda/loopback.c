// torch's rendezvous listens on every interface, whatever address it is given. A rehearsed server must not.
#include "stand_in.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <netdb.h>
#include <sys/syscall.h>
#include <unistd.h>

static int bind_socket(int socket, const void *address, socklen_t size_bytes) {
  return syscall(SYS_bind, socket, address, size_bytes);
}

// Replaces the C library's, since the stand-in is preloaded.
int bind(int socket, __CONST_SOCKADDR_ARG given, socklen_t size_bytes) {
  const struct sockaddr *address = given.__sockaddr__;
  if (!setting("REHEARSE_SERVER", 0)) {
    return bind_socket(socket, address, size_bytes);
  }
  if (address->sa_family == AF_INET && given.__sockaddr_in__->sin_addr.s_addr == INADDR_ANY) {
    struct sockaddr_in local = *given.__sockaddr_in__;
    local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return bind_socket(socket, &local, sizeof local);
  }
  if (address->sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&given.__sockaddr_in6__->sin6_addr)) {
    struct sockaddr_in6 local = *given.__sockaddr_in6__;
    int is_v6_only = 0;
    getsockopt(socket, IPPROTO_IPV6, IPV6_V6ONLY, &is_v6_only, &(socklen_t){sizeof is_v6_only});
    // The clients of a socket for both families call 127.0.0.1.
    inet_pton(AF_INET6, is_v6_only ? "::1" : "::ffff:127.0.0.1", &local.sin6_addr);
    return bind_socket(socket, &local, sizeof local);
  }
  return bind_socket(socket, address, size_bytes);
}

// The rendezvous would also ask the name server about each of its clients.
int getnameinfo(const struct sockaddr *address, socklen_t size_bytes, char *host, socklen_t host_bytes, char *service,
                socklen_t service_bytes, int flags) {
  typeof(getnameinfo) *look_up = dlsym(RTLD_NEXT, __func__);
  if (setting("REHEARSE_SERVER", 0)) {
    flags = (flags | NI_NUMERICHOST) & ~NI_NAMEREQD;
  }
  return look_up(address, size_bytes, host, host_bytes, service, service_bytes, flags);
}
