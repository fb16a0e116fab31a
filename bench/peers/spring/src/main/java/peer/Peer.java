package peer;

import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;

/** With the argument {@code worker} it serves the queues; with {@code launcher} it runs jobs. */
@SpringBootApplication(proxyBeanMethods = false)
public class Peer {
  public static void main(String[] arguments) throws Exception {
    System.setOut(System.err);
    var context = SpringApplication.run(Peer.class, arguments);
    if (arguments[0].equals("worker")) {
      context.getBean(Worker.class).listen();
      System.err.println("is ready");
      return;
    }
    try (context) {
      System.err.println("is ready");
      context.getBean(Launcher.class).serveRequests();
    }
  }
}
