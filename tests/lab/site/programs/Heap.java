/** Keeps so many MiB alive, on a heap that the JVM sizes from its cgroup. */
public class Heap {
    public static void main(String[] words) throws InterruptedException {
        byte[][] blocks = new byte[Integer.parseInt(words[0]) * 16][];
        for (int n = 0; n < blocks.length; n++) blocks[n] = new byte[1 << 16];
        Thread.sleep(2000);
        System.out.println(blocks.length / 16);
        System.out.println(Runtime.getRuntime().maxMemory() >> 20);
    }
}
